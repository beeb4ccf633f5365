import pytest

from lobule.demo import generate_cohort
from tests.demo.reading import Demo


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Few slides, with fine pixels."""
    return Demo(generate_cohort(tmp_path_factory.mktemp("small"), patients=4, side_um=512).parent)


@pytest.fixture(scope="session")
def full(tmp_path_factory):
    """Half of the default cohort, with coarse pixels."""
    return Demo(generate_cohort(tmp_path_factory.mktemp("full"), patients=12, mpp=2).parent)
