"""Several networks as one, each trained on its own share of every batch."""

from typing import Any

import torch
from torch import Tensor, nn

from lobule.errors import UserError
from lobule.networks import build_network
from lobule.networks.timm_encoder import WithEncoder
from lobule.networks.timm_sources import Normalisation


class Ensemble(nn.Module):
    """Averages the logits of networks that have a pretrained encoder. `members` describes each, by a name."""

    def __init__(self, outputs: int, members: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self.members = nn.ModuleDict({name: build_network(each, outputs) for name, each in members.items()})
        if not (members and all(isinstance(member, WithEncoder) for member in self.members.values())):
            raise ValueError("its members must be networks with an `encoder`.")

    def standalone(self, description: dict[str, Any]) -> dict[str, Any]:
        """This network's description, rewritten so that building it needs neither the hub nor a folder."""
        members: Any = self.members
        return description | {
            "members": {name: members[name].standalone(each) for name, each in description["members"].items()}
        }

    def normalisation(self) -> Normalisation:
        """The mean and deviation that all members expect, since they are given the same images."""
        members: Any = self.members
        expected = {name: member.normalisation() for name, member in members.items()}
        first, *others = expected.values()
        if any(other != first for other in others):
            each = "; ".join(f"{name}: mean {mean}, std {std}" for name, (mean, std) in expected.items())
            raise UserError(
                f"model.network.members: their weights expect different normalisations ({each}). "
                "Choose encoders that agree, or give all of them one with model.mean and model.std."
            )
        return first

    def load_pretrained(self) -> None:
        """Fetch the weights of every member's encoder."""
        members: Any = self.members.values()
        for member in members:
            member.load_pretrained()

    def forward(self, image: Tensor) -> Tensor:
        members = list(self.members.values())
        if not self.training:
            return torch.stack([member(image) for member in members]).mean(0)
        if len(image) < len(members):
            raise UserError(f"batch_size: each of the {len(members)} members needs a patch of every batch.")
        shares = image.tensor_split(len(members))
        return torch.cat([member(share) for member, share in zip(members, shares, strict=True)])
