import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image

from lobule import UserError, api, load_model
from tests.cohorts import TINY, read_csv, write_cohort
from tests.loop.test_learning_curve import write_table


def test_the_bundle_is_the_ensemble_that_predict_runs(study):
    cohort = write_cohort(study / "data", 4)
    given = "steps=2", "folds=2", "model.flips=true", "classes={foreground:'<b>|x'}"
    run = api.train(*TINY, *given, cohort=cohort, out="run")
    graph = api.export(run=run, out="bundle")
    new = write_cohort(study / "new", 6).with_name("P05.png")

    def predicted(source):
        out = api.predict(run=source, images=new, mpp=0.5, probabilities=True, out=f"by_{source}").parent
        return tifffile.imread(out / "P05.probabilities.tif"), (out / "P05.geojson").read_bytes()

    (levels, shapes), pixels = predicted("run"), np.array(Image.open(new))
    folds = [load_model(path) for path in run.glob("models/fold_?")]
    views = [(), (0,), (1,), (0, 1)]
    mean = np.mean([np.flip(m.scores(np.flip(pixels, v).copy()), v) for m in folds for v in views], axis=0)
    (scores,) = onnxruntime.InferenceSession(graph).run(None, {"pixels": pixels[None]})
    assert scores[0] == pytest.approx(np.moveaxis(mean, 2, 0), abs=1e-4)
    assert 255 * scores[0, 0] == pytest.approx(levels, abs=0.51)

    card, dice = (
        (study / "bundle/MODEL_CARD.md").read_text(),
        json.loads((run / "metrics.json").read_bytes())["dice"],
    )
    assert f"| Dice | {dice['value']:.3f}" in card and r"outline \<b\>\|x" in card and "on 4 patients" in card
    texts = (
        path.read_bytes() for path in study.glob("bundle/**/*") if path.suffix in (".json", ".yaml", ".md")
    )
    assert not any(b"P01" in text or bytes(study) in text for text in texts)
    assert [path.name for path in api.export(run=run, fold=1).parent.glob("models/*")] == ["fold_1"]

    shutil.rmtree(run)
    assert predicted("bundle")[1] == shapes
    with pytest.raises(UserError, match="was trained on patient"):
        api.evaluate(run="bundle", cohort=cohort)


def test_a_tabular_run_is_exported_too(study):
    run = api.train(*write_table(30, 1), out="run")
    table = read_csv("table.csv").head(3)
    table.assign(patient_id="new " + table["f0"]).to_csv("new.csv", index=False)
    bundle = api.export(run=run, out="bundle")
    first, second = (api.predict(run=source, table="new.csv").read_bytes() for source in (run, bundle))
    assert first == second
    assert "| AUC |" in (bundle / "MODEL_CARD.md").read_text()
