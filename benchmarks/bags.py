"""Training on bags, against torchmil's ABMIL on the same patients: the time to the same held-out AUC.

    python -m benchmarks.bags tcga      # ductal against lobular, from LOBULE_TEST_DATA
    python -m benchmarks.bags large     # 500 synthetic bags of 10,000 x 1,024, which take 10 GB of disk

It needs `pip install torchmil`. The peer gets standardised features, is scored after each epoch at no cost, and
stops as soon as it is within 0.01 of Lobule's AUC. So it is timed as if it knew when to stop.
"""

import argparse
import os
import resource
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from lobule.cli.compose import compose_settings
from lobule.cohort.splits import Fold
from lobule.commands.train import open_learner
from lobule.settings import Settings
from lobule.training.bag_learner import BagLearner

TOLERANCE = 0.01
PATCHES, WIDTH, TISSUES, LESION_SHARE = 10_000, 1024, 16, 0.02


def write_large(folder: Path, patients: int) -> None:
    """Patches of sixteen kinds of tissue, in shares that vary. In half of the patients, 2% are of one more kind."""
    random = np.random.default_rng(0)
    kinds = np.repeat(np.arange(TISSUES + 1), 4096)
    centres = 0.25 * random.standard_normal((TISSUES + 1, WIDTH), np.float32)
    pool = (centres[kinds] + random.standard_normal((len(kinds), WIDTH), np.float32)).astype(np.float16)
    for number in range(patients):
        lesion = LESION_SHARE * (number % 2)
        shares = np.append(random.dirichlet(np.ones(TISSUES)) * (1 - lesion), lesion)
        np.save(folder / f"{number}.npy", pool[random.choice(len(pool), PATCHES, p=shares[kinds] / 4096)])
    rows = [(f"P{n}", f"{n}.npy", ("absent", "present")[n % 2], "true") for n in range(patients)]
    table = pd.DataFrame(rows, columns=["patient_id", "embeddings", "label", "synthetic"])
    table.to_csv(folder / "cohort.csv", index=False)


def lobule(learner: BagLearner, fold: Fold) -> tuple[float, float, torch.nn.Module]:
    """The CPU seconds to train a fold, its AUC, and its ensemble."""
    start = time.process_time()
    model = learner.fit(fold, Path(), lambda _: None)
    seconds, rows = time.process_time() - start, learner.data.rows_of(fold.held_out)
    return seconds, roc_auc_score(rows["label"], learner.predict(model, rows).iloc[:, 2]), model.ensemble


def peer(
    learner: BagLearner, fold: Fold, ensemble: torch.nn.Module, goal: float, lr: float, most_seconds: float
) -> tuple[float, float, int]:
    """The CPU seconds that torchmil trained for, its best AUC, and its epochs."""
    from torchmil.models import ABMIL

    def bag(patient: str) -> torch.Tensor:
        features = np.concatenate([np.load(entry.embeddings) for entry in learner.slides[patient]])
        return ensemble.standardised(torch.from_numpy(features))[None]

    torch.manual_seed(0)
    network = ABMIL(in_shape=(learner.header.width,), gated=True)
    optimizer, random = torch.optim.Adam(network.parameters(), lr), np.random.default_rng(0)
    training, held_out = (learner.data.rows_of(side) for side in (fold.training, fold.held_out))
    labels, seconds, best, epochs = torch.tensor(learner.target.encode(training)).float(), 0.0, 0.0, 0
    while best < goal and seconds < most_seconds:
        start = time.process_time()
        for row in random.permutation(len(training)):
            optimizer.zero_grad()
            _, losses = network.compute_loss(labels[row : row + 1], bag(training["patient_id"].iloc[row]))
            sum(losses.values()).backward()
            optimizer.step()
        seconds, epochs = seconds + time.process_time() - start, epochs + 1
        with torch.no_grad():
            scores = [network(bag(patient)).item() for patient in held_out["patient_id"]]
        best = max(best, roc_auc_score(held_out["label"], scores))
    return seconds, best, epochs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", choices=["tcga", "large"])
    parser.add_argument("--patients", type=int, default=500)
    parser.add_argument(
        "--rates", type=float, nargs="*", default=[1e-3, 1e-4], help="of the peer, each tried"
    )
    parser.add_argument(
        "--patience", type=float, default=4, help="the peer gives up at this multiple of our time"
    )
    options = parser.parse_args()
    tcga = Path(os.environ.get("LOBULE_TEST_DATA", "../shared/data")).resolve() / "tcga_brca_bags"
    torch.set_num_threads(1)
    # The first optimiser imports for seconds, which would count against whoever goes first.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    with TemporaryDirectory() as study, chdir(study):
        given = [f"cohort={tcga / 'cohort.csv'}", f"patients={tcga / 'patients.csv'}", "target=subtype"]
        if options.data == "large":
            write_large(Path(), options.patients)
            given = ["cohort=cohort.csv", "target=label", "only_fold=0"]
        learner = open_learner(compose_settings(Settings, ["model=abmil", "device=cpu", *given]))
        for fold in learner.folds:
            seconds, auc, ensemble = lobule(learner, fold)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{fold.name}  Lobule {seconds:.1f} s, AUC {auc:.3f}, peak {peak:.2f} GB", flush=True)
            for lr in options.rates:
                spent, best, epochs = peer(
                    learner, fold, ensemble, auc - TOLERANCE, lr, options.patience * seconds
                )
                ratio = f"{'' if best >= auc - TOLERANCE else 'over '}{spent / seconds:.1f}x"
                print(
                    f"  torchmil at lr {lr:g}: {spent:.1f} s, {epochs} epochs, AUC {best:.3f}; {ratio}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
