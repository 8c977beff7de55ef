"""The link GAT, which predicts whether two posts are about one event."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.common.device import HostLinear
from fedevent.features.graph import NODE_FEATURE_COUNT, PAIR_FEATURE_COUNT, PostGraph

HOP_COUNT = 3
HIDDEN_SIZE = 32
CPU_TILE_SIZE = 192  # posts on a side: few enough for the hidden layer to stay in the cache
GPU_TILE_SIZE = 1024


class EdgeFeatureAttention(nn.Module):
    """One hop: x_i <- unit(sum_j a_ij x_j), with a_i = softmax_j(MLP(features_ij)).

    Attention comes from the features on an edge and x is never transformed, so the weights fit
    any language and any embedder.
    """

    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Sequential(
            HostLinear(PAIR_FEATURE_COUNT + 1, 8), nn.ReLU(), HostLinear(8, 1)
        )

    def forward(self, graph: PostGraph, embeddings: Sequence[Tensor]) -> list[Tensor]:
        attention = self.score(graph.edge_features).view_as(graph.neighbors).softmax(dim=1)
        sums = (
            F.embedding_bag(graph.neighbors, matrix, mode="sum", per_sample_weights=attention)
            for matrix in embeddings
        )
        return list(map(_normalize_rows, sums))


class LinkGAT(nn.Module):
    """P(same event) from a pair's features and from its cosines after each hop of propagation.

    It computes on the graph's device, and its weights stay on the CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hops = nn.ModuleList(EdgeFeatureAttention() for _ in range(HOP_COUNT))
        self.pair = nn.Linear(PAIR_FEATURE_COUNT + 2 * HOP_COUNT, HIDDEN_SIZE)
        self.post = nn.Sequential(
            HostLinear(NODE_FEATURE_COUNT, 16), nn.ReLU(), HostLinear(16, HIDDEN_SIZE, bias=False)
        )
        self.out = nn.Linear(HIDDEN_SIZE, 1)

    @torch.no_grad()
    def predict_probabilities(self, graph: PostGraph) -> Tensor:
        """Return the symmetric (N, N) probabilities, on the CPU."""
        propagated, upper = (
            self.propagate_embeddings(graph),
            torch.zeros_like(graph.pair_features[0]),
        )
        size = CPU_TILE_SIZE if upper.is_cpu else GPU_TILE_SIZE
        for top, left in combinations_with_replacement(range(0, len(graph), size), 2):
            rows, columns = slice(top, top + size), slice(left, left + size)
            upper[rows, columns] = self(graph, propagated, rows, columns).sigmoid_()
        upper.triu_(1)
        return (upper + upper.T).fill_diagonal_(1).cpu()

    def propagate_embeddings(self, graph: PostGraph) -> list[Tensor]:
        """Return each of the graph's embeddings after each hop."""
        embeddings: Sequence[Tensor] = graph.node_embeddings
        propagated: list[Tensor] = []
        for hop in self.hops:
            embeddings = hop(graph, embeddings)
            propagated += embeddings
        return propagated

    def forward(
        self, graph: PostGraph, propagated: list[Tensor], rows: Tensor | slice, columns: slice
    ) -> Tensor:
        """Return the logits of the posts `rows` against the posts `columns`."""
        hidden = self.embed_pairs(graph, propagated, rows, columns)
        weight, bias = (parameter.to(hidden.device) for parameter in self.out.parameters())
        return torch.addmm(bias, weight, hidden.flatten(1)).view_as(hidden[0])

    def embed_pairs(
        self, graph: PostGraph, propagated: list[Tensor], rows: Tensor | slice, columns: slice
    ) -> Tensor:
        """Return the (H, R, C) hidden layer of the posts `rows` against the posts `columns`."""
        cosines = [(matrix[rows] @ matrix[columns].T)[None] for matrix in propagated]
        features = torch.cat([graph.pair_features[:, rows, columns], *cosines])  # (F, R, C)
        weight, bias = (parameter.to(features.device) for parameter in self.pair.parameters())
        hidden = (weight @ features.flatten(1)).unflatten(1, features.shape[1:])
        hidden += (self.post(graph.node_features[rows]) + bias).T[:, :, None]  # (H, R, C)
        hidden += self.post(graph.node_features[columns]).T.contiguous()[:, None]
        return hidden.relu_()


def _normalize_rows(rows: Tensor) -> Tensor:
    """Normalize rows. A product is quicker to differentiate than `F.normalize`'s quotient."""
    return rows * rows.norm(dim=1, keepdim=True).clamp(min=1e-6).reciprocal()
