"""Nuclei of TNBC as one would train them without Lobule: MONAI, Lightning and cached data.

python benchmarks/monai_baseline.py DIR SPLITS.csv STEPS

The network, scale, patch, batch and folds are those of `lobule train model=unet data=tnbc`. The optimiser is the
usual AdamW, at the rate that Lobule gives it, where Lobule's default is Muon.
"""

import csv
import sys
from pathlib import Path

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet
from monai.utils import set_determinism
from pytorch_lightning import LightningModule, Trainer
from torch.nn import functional
from torch.utils.data import RandomSampler

PATCH, BATCH, RATE = 96, 8, 0.003
BOTH = ("image", "label")


class Segmenter(LightningModule):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.loss = steps, DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
        self.network = BasicUNet(
            2, 3, 2, (16, 32, 64, 128, 256, 16), ("relu", {"inplace": True}), "batch", False
        )

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.loss(self.network(batch["image"]), batch["label"])

    def predict_step(self, batch: dict) -> torch.Tensor:
        """Twice the overlap, and the sum of both areas, at the masks' own resolution."""
        logits, truth = (
            sliding_window_inference(batch["image"], 256, 1, self.network),
            batch["label"][:, 0] > 0,
        )
        found = functional.interpolate(logits, truth.shape[-2:], mode="bilinear").argmax(1) > 0
        return torch.stack([2 * (found & truth).sum(), found.sum() + truth.sum()])

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), RATE)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, self.steps, pct_start=0.05)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rates, "interval": "step"}}


def dataset(images: list[Path], training: bool) -> CacheDataset:
    files = [
        {"image": image, "label": image.parents[1] / image.parent.name.replace("Slide", "GT") / image.name}
        for image in images
    ]
    steps = [
        transforms.LoadImaged(BOTH, ensure_channel_first=True),
        transforms.Lambdad("image", lambda image: (image[:3] / 255 - 0.7) / 0.2),
        transforms.Lambdad("label", lambda label: (label[:1] > 0).float()),
        transforms.Resized("image", (256, 256), mode="area"),
    ]
    augmented = [
        transforms.Resized("label", (256, 256), mode="area"),
        transforms.AsDiscreted("label", threshold=0.5),
        transforms.FgBgToIndicesd("label"),
        transforms.EnsureTyped(BOTH, track_meta=False),
        transforms.RandCropByPosNegLabeld(
            BOTH,
            "label",
            (PATCH, PATCH),
            fg_indices_key="label_fg_indices",
            bg_indices_key="label_bg_indices",
        ),
        transforms.RandFlipd(BOTH, 0.5, 0),
        transforms.RandRotate90d(BOTH, 0.75),
        transforms.RandScaleIntensityd("image", 0.2, 0.8, channel_wise=True),
        transforms.RandShiftIntensityd("image", 0.2, prob=0.8, channel_wise=True),
        transforms.RandGaussianSmoothd("image", (0.3, 1), (0.3, 1), prob=0.25),
        transforms.SelectItemsd(BOTH),
    ]
    return CacheDataset(files, transforms.Compose(steps + augmented * training), progress=False)


def main(folder: Path, splits: Path, steps: int) -> None:
    set_determinism(0)
    with splits.open(encoding="utf-8-sig") as lines:
        folds = {row["patient_id"][-2:]: row["fold"] for row in csv.DictReader(lines)}
    images, counts = sorted(folder.glob("Slide_*/*.png")), []
    for fold in sorted(set(folds.values())):
        held_out = [image for image in images if folds[image.parent.name[-2:]] == fold]
        set_track_meta(True)
        training, testing = dataset([i for i in images if i not in held_out], True), dataset(held_out, False)
        set_track_meta(False)
        model = Segmenter(steps)
        trainer = Trainer(
            max_steps=steps, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.fit(
            model,
            DataLoader(training, batch_size=BATCH, sampler=RandomSampler(training, True, steps * BATCH)),
        )
        counts += trainer.predict(model, DataLoader(testing))
    twice_shared, both = torch.stack(counts).sum(0)
    print(float(twice_shared / both))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
