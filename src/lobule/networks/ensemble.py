"""Several networks as one, each trained on its own share of every batch."""

from typing import Any

import torch
from torch import Tensor, nn

from lobule.errors import UserError
from lobule.networks import build_network
from lobule.networks.timm_encoder import WithEncoder


class Ensemble(nn.Module):
    """`members` describes, by name, networks that have a pretrained encoder. Prediction averages their logits."""

    def __init__(self, outputs: int, members: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self.members = nn.ModuleDict({name: build_network(each, outputs) for name, each in members.items()})
        if not (members and all(isinstance(member, WithEncoder) for member in self.members.values())):
            raise ValueError("its members must be networks with an `encoder`.")

    def load_pretrained(self) -> tuple[list[float], list[float]]:
        """All members learn with the first one's normalisation."""
        members: Any = self.members.values()
        first, *_ = (member.load_pretrained() for member in members)
        return first

    def forward(self, image: Tensor) -> Tensor:
        members = list(self.members.values())
        if not self.training:
            return torch.stack([member(image) for member in members]).mean(0)
        if len(image) < len(members):
            raise UserError(f"batch_size: each of the {len(members)} members needs a patch of every batch.")
        shares = image.tensor_split(len(members))
        return torch.cat([member(share) for member, share in zip(members, shares, strict=True)])
