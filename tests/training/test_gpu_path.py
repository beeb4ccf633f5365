"""What a GPU would run, as far as a CPU can show it. tests/gpu has the checks for a real one."""

import json
import random
import threading
import warnings
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn

from lobule import UserError, api, load_model
from lobule.commands.train import open_learner
from lobule.inference import model as precision
from lobule.inference.model import Model
from lobule.networks import build_network
from lobule.training import module as training
from lobule.training.graphs import WARM_UP_STEPS, GraphedStep
from lobule.training.loader import Prefetcher, loader_threads
from lobule.training.module import FoldModule, fit
from lobule.training.optimizers import Muon
from lobule.training.ranks import SynchronisedNorms
from tests.cohorts import TINY, discs, settings, write_cohort
from tests.training.test_every_model import MODELS, NETWORKS

QUICK = [*TINY, "folds=2", "only_fold=0", "steps=4"]


@pytest.fixture
def learner(study):
    write_cohort(study, 4)
    return open_learner(settings(*QUICK))


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in for CUDA's streams and graphs, which notes what is recorded and replayed."""
    state = SimpleNamespace(recording=False, recordings=0, replays=0, debug="default")
    stream = SimpleNamespace(wait_stream=lambda _: None)

    @contextmanager
    def graph(*_, **__):
        state.recording, state.recordings = True, state.recordings + 1
        try:
            yield
        finally:
            state.recording = False

    def replay():
        state.replays += 1

    stand_ins = {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "set_stream": lambda _: None,
        "stream": lambda _: nullcontext(),
        "graph": graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=replay),
        "set_sync_debug_mode": lambda mode: setattr(state, "debug", mode),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return state


def test_a_step_is_recorded_once_and_replayed_on_each_new_batch(cuda):
    seen = []
    step = GraphedStep(lambda batch: seen.append(batch[0]) or batch[0].sum())
    for number in range(8):
        step([torch.tensor([float(number)])])
        assert seen[-1].item() == number
    assert (len(seen), cuda.recordings, cuda.replays) == (WARM_UP_STEPS + 1, 1, 8 - WARM_UP_STEPS)


@pytest.mark.parametrize("obstacle", ["waits", "python_random", "torch_random", "fails"])
def test_a_step_that_cannot_be_replayed_stays_eager_and_skips_no_batch(cuda, obstacle):
    def step(batch):
        if obstacle == "waits" and cuda.debug == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if obstacle == "fails" and cuda.recording:
            raise RuntimeError("operation not permitted when stream is capturing")
        {"python_random": random.random, "torch_random": lambda: torch.rand(1)}.get(obstacle, int)()
        return batch[0].sum()

    graphed = GraphedStep(step)
    assert [graphed([torch.tensor([float(number)])]).item() for number in range(8)] == list(range(8))
    assert (cuda.replays, cuda.debug, graphed.graph) == (0, "default", None)


@pytest.mark.parametrize("name", [name for name in NETWORKS if MODELS[name].task != "boxes"])
def test_no_loss_reads_a_value_back_from_the_device(name):
    """Tensors on the meta device have no values, so `item` and `nonzero`, which a graph can't hold, fail there."""
    from lobule.annotations import ClassMap
    from lobule.data.tiling import Scale
    from lobule.tasks import load_task

    chosen = settings(f"model={name}")
    task = load_task(chosen.model.task)
    plan = SimpleNamespace(class_map=ClassMap.build(["1", "2"]), scale=Scale(0.5), diameters={}, options={})
    per_pixel = chosen.model.task in ("segmentation", "points")
    logits = torch.empty(2, task.outputs(plan), *[32, 32][: 2 * per_pixel], device="meta", requires_grad=True)
    targets = torch.empty(2, 32, 32, 4, dtype=torch.uint8, device="meta")
    task.loss(plan, chosen.loss).to("meta")([logits], targets, torch.ones((), device="meta")).backward()
    assert logits.grad.shape == logits.shape


def test_muon_takes_its_rate_as_a_tensor():
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 8, 3, bias=False)]
    layers.append(deepcopy(layers[0]))
    gradient = torch.randn_like(layers[0].weight)
    for layer, rate in zip(layers, (0.1, torch.tensor(0.1)), strict=True):
        layer.weight.grad = gradient.clone()
        with torch.no_grad():
            Muon(layer, 1, 0.1)._step_matrices([layer.weight], rate, 0.1)
    torch.testing.assert_close(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize("name", NETWORKS)
def test_synchronising_the_norms_for_ddp_changes_no_output(name):
    description = MODELS[name].network | ({"weights": "random"} if "weights" in MODELS[name].network else {})
    torch.manual_seed(0)
    network = build_network(description, 6).eval()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.1)
    images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        expected, names = network(images), list(network.state_dict())
        converted = SynchronisedNorms().apply(network)
        torch.testing.assert_close(converted(images), expected, atol=1e-4, rtol=1e-4)
    assert list(converted.state_dict()) == names
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in converted.modules())


def test_a_norm_of_the_users_own_keeps_what_it_adds():
    class Rectified(nn.BatchNorm2d):
        def forward(self, values):
            return super().forward(values).relu()

    assert SynchronisedNorms().apply(nn.Sequential(Rectified(1)))(torch.randn(2, 1, 4, 4)).min() == 0


def test_one_set_of_threads_makes_every_batch_once_across_rounds(learner, monkeypatch):
    module, made = (
        learner.with_settings(settings(*QUICK, "workers=2", "steps=20")).module(learner.folds[0]),
        [],
    )
    batch = module.train_batches.sampler.batch

    def noted(size, seed):
        made.append((seed[-1], threading.current_thread(), cv2.getNumThreads()))
        return batch(size, seed)

    monkeypatch.setattr(module.train_batches.sampler, "batch", noted)
    fit(module, "cpu", "fold", learner.inventory.cohort.path.with_name("last.ckpt"))
    numbers, threads, opencv = zip(*made, strict=True)
    assert (sorted(numbers), len(module.curves), set(opencv)) == (list(range(20)), 10, {1})
    assert len(set(threads)) <= 2
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_in_a_loader_thread_reaches_the_training_loop():
    with loader_threads(2, torch.device("cpu")) as threads, pytest.raises(IndexError):
        batches = Prefetcher(["first"], 3, threads)
        assert batches[0] == "first"
        batches[1]


@pytest.mark.parametrize(("minutes", "expected"), [(1, 0), (0, 3)])
def test_checkpoints_follow_the_clock(learner, study, monkeypatch, minutes, expected):
    saved = []
    monkeypatch.setattr(Trainer, "save_checkpoint", lambda *_, **__: saved.append(1))
    monkeypatch.setattr(training.time, "monotonic", lambda: 0.0)
    changed = learner.with_settings(settings(*QUICK, f"checkpoint_minutes={minutes}"))
    changed.fit(learner.folds[0], study, lambda _: None)
    assert len(saved) == expected


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_card_without_bfloat16_scales_its_gradients_and_predicts_in_float16_too(
    learner, study, monkeypatch, optimizer
):
    for owner in (precision, training):
        monkeypatch.setattr(owner, "precision_of", lambda _: torch.float16)
    chosen = settings(*QUICK, "model=unet", f"optimizer={optimizer}", "steps=6", "lr=0.02", "patch=64")
    module, types, gradients = learner.with_settings(chosen).module(learner.folds[0]), set(), []
    module.model.network.final_conv.register_forward_hook(lambda _, __, logits: types.add(logits.dtype))
    module.model.network.final_conv.bias.register_hook(
        lambda gradient: gradients.append(gradient.abs().max())
    )
    fit(module, "cpu", "fold", study / "last.ckpt")
    module.chosen_model().batch_scores(discs(0, 64)[0][None])
    assert types == {torch.float16}
    assert gradients[-1] > 100
    assert module.curves[-1]["loss"] < module.curves[0]["loss"]


def test_running_out_of_memory_says_what_to_lower(learner, study, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(FoldModule, "training_step", exhausted)
    with pytest.raises(UserError, match=r"Lower `batch_size` \(now 2\) or `patch` \(now 64\)"):
        learner.fit(learner.folds[0], study, lambda _: None)
    monkeypatch.setattr(Model, "deployed", exhausted)
    with pytest.raises(UserError, match="device=cpu"):
        learner.module(learner.folds[0]).model.batch_scores(discs(0, 64)[0][None])


def test_a_run_records_its_hardware_and_scores_that_overflow_are_an_error(study):
    write_cohort(study, 4)
    run = api.train(*QUICK, "cohort=cohort.csv")
    assert json.loads((run / "models/fold_0.hardware.json").read_text())["precision"] == "float32"
    assert "Training ran on one CPU in float32 precision." in (run / "report.html").read_text()
    model = load_model(run / "models/fold_0")
    model.network.output.bias.data[0] = np.inf
    with pytest.raises(UserError, match="not finite"):
        model.predict(discs(0)[0])
