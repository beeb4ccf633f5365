"""Networks that score a bag of patch features, for multiple instance learning.

The contract: one is built as `Network(features=W, outputs=N, **settings)` and takes standardised features
(batch, patches, W). It returns the outputs (batch, N), and each patch's attention (batch, patches), which sums to 1.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class MeanPool(nn.Module):
    """One layer on each patch, the mean over the patches, and a linear layer. Every patch weighs the same."""

    def __init__(self, features: int, outputs: int, width: int = 64, dropout: float = 0.25) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(features, width), nn.ReLU(inplace=True))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, outputs))

    def forward(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.encode(bags)
        attention = self.attend(patches).softmax(1)
        return self.head((attention[:, None] @ patches)[:, 0]), attention

    def encode(self, bags: Tensor) -> Tensor:
        """What is pooled, as (batch, patches, width)."""
        return self.project(bags)

    def attend(self, patches: Tensor) -> Tensor:
        """The logit of each patch's attention."""
        return patches.new_zeros(patches.shape[:2])


class ABMIL(MeanPool):
    """Attention-based multiple instance learning, with the gated attention of Ilse et al. 2018."""

    def __init__(self, features: int, outputs: int, width: int = 64, dropout: float = 0.25) -> None:
        super().__init__(features, outputs, width, dropout)
        self.gates, self.score = nn.Linear(width, width // 2 * 2), nn.Linear(width // 2, 1, bias=False)

    def attend(self, patches: Tensor) -> Tensor:
        content, gate = self.gates(patches).chunk(2, dim=-1)
        return self.score(content.tanh() * gate.sigmoid())[..., 0]


class BagTransformer(ABMIL):
    """Transformer layers, in which each patch sees the rest of its bag, and then attention pooling.

    The patches exchange information through a few learnt summaries (Lee et al. 2019), so that time and memory grow
    with their number and not with its square. Their positions are not used.
    """

    def __init__(
        self,
        features: int,
        outputs: int,
        width: int = 64,
        dropout: float = 0.25,
        layers: int = 1,
        heads: int = 4,
        summaries: int = 8,
    ) -> None:
        super().__init__(features, outputs, width, dropout)
        self.queries = nn.Parameter(torch.randn(layers, 1, summaries, width))
        self.gather = nn.ModuleList(CrossAttention(width, heads) for _ in range(layers))
        self.scatter = nn.ModuleList(CrossAttention(width, heads) for _ in range(layers))

    def encode(self, bags: Tensor) -> Tensor:
        patches = self.project(bags)
        for queries, gather, scatter in zip(self.queries, self.gather, self.scatter, strict=True):
            patches = scatter(patches, gather(queries.expand(len(bags), -1, -1), patches))
        return patches


class CrossAttention(nn.Module):
    """A transformer layer in which `tokens` attend to `context`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.feed = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        queries, keys = (functional.layer_norm(each, each.shape[-1:]) for each in (tokens, context))
        tokens = tokens + self.attention(queries, keys, keys, need_weights=False)[0]
        return tokens + self.feed(functional.layer_norm(tokens, tokens.shape[-1:]))
