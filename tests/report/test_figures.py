import numpy as np

from lobule.report.document import figure_svg, new_figure


def test_a_crowd_of_dots_is_stored_as_pixels_and_a_few_stay_editable():
    def svg(count):
        figure, (lines, cloud) = new_figure(columns=2)
        x, y = np.random.default_rng(0).random((2, count))
        lines.plot(x, y, "o")
        cloud.scatter(x, y, label="$a$")
        cloud.legend(loc="upper left")
        return figure_svg(figure)

    few, crowd = svg(50), svg(20_000)
    assert b"<image" not in few and b">$a$<" in few
    assert len(crowd) < 300_000
