from copy import deepcopy

import pytest
import torch

from lobule.cli.compose import compose_settings
from lobule.data.sampling import UNCHANGED, PatchSampler
from lobule.settings import Settings
from lobule.training.loader import Batches
from lobule.training.module import fit
from lobule.training.network_learner import NetworkLearner
from lobule.training.preparation import prepare
from tests.cohorts import write_cohort

UNET = ["model=unet", "model.network.width=2"]
FROZEN = ["model=encoder_unet", "model.network.encoder=test_resnet", "model.network.weights=random"]
FROZEN += ["model.network.frozen=true", "model.network.width=4", "lr=0.05"]


@pytest.mark.parametrize("network", [UNET, FROZEN])
def test_stale_batch_statistics_neither_lower_a_trials_rank_nor_are_changed(network, study):
    write_cohort(study, 4)
    given = [*network, "cohort=cohort.csv", "folds=2", "patch=64", "batch_size=4", "steps=10"]
    prepared = prepare(study / "cohort.csv", compose_settings(Settings, given))
    module = NetworkLearner(prepared).module(next(prepared.split.folds()))
    fit(module, "cpu", "fold", study / "weights.ckpt")
    patches = Batches(PatchSampler(list(prepared.tiles.values()), 64, UNCHANGED, False, None), 4, (0,))
    score = module.interim_score(patches)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d) and norm.training:
            norm.running_mean += 100
    before = deepcopy(module.state_dict())
    assert module.interim_score(patches) == score > 0
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
