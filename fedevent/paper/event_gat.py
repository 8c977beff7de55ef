"""The paper's graph encoder: two attention layers that embed each post in 32 dimensions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.errors import FedEventError
from fedevent.paper.graph import AttributeGraph

HEAD_COUNT = 4
OUTPUT_DIMENSION = 32


class ResidualGATLayer(nn.Module):
    """KPGNN's layer. In each head z = W h, and

    h_i' = z_i + sum_j softmax_j(LeakyReLU(v . [z_j ; z_i])) z_j
    """

    def __init__(self, input_dimension: int, head_count: int) -> None:
        super().__init__()
        head_dimension = OUTPUT_DIMENSION // head_count
        self.weight = nn.Parameter(torch.empty(head_count, head_dimension, input_dimension))
        self.attention = nn.Parameter(torch.empty(head_count, 1, 2 * head_dimension))
        for head in *self.weight.data, *self.attention.data:
            nn.init.xavier_normal_(head, nn.init.calculate_gain("relu"))

    def forward(self, inputs: Tensor, edges: Tensor) -> Tensor:
        z = F.linear(inputs, self.weight.flatten(0, 1)).unflatten(1, self.weight.shape[:2])
        halves = self.attention[:, 0].chunk(2, dim=1)
        source_scores, target_scores = ((z * half).sum(dim=2) for half in halves)  # each (N, heads)
        scores = F.leaky_relu(
            source_scores.index_select(0, edges[0]) + target_scores.index_select(0, edges[1])
        )
        weights = _compute_edge_softmax(scores, edges[1], len(z))  # (E, heads)
        return z.index_add(0, edges[1], weights[..., None] * z.index_select(0, edges[0])).flatten(1)


class EventGAT(nn.Module):
    """Four heads of 8, an ELU, then one head of 32."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.first = ResidualGATLayer(feature_count, HEAD_COUNT)
        self.second = ResidualGATLayer(OUTPUT_DIMENSION, 1)

    def forward(self, graph: AttributeGraph, rows: Tensor) -> Tensor:
        """Return the outputs of `rows`, using only the edges within two hops of them."""
        if graph.features.shape[1] != self.feature_count:
            raise FedEventError(
                f"Expected {self.feature_count} input features, got {graph.features.shape[1]}: "
                "the model was trained with an embedder of another dimension."
            )
        incoming_edges = graph.get_incoming_edges(rows)
        hidden = F.elu(self.first(graph.features, graph.get_incoming_edges(incoming_edges[0])))
        return self.second(hidden, incoming_edges)[rows]

    @torch.no_grad()
    def predict_embeddings(self, graph: AttributeGraph) -> Tensor:
        """Return every post's outputs, without gradients."""
        return self(graph, torch.arange(len(graph)))


def _compute_edge_softmax(scores: Tensor, targets: Tensor, node_count: int) -> Tensor:
    """Normalize the (E, heads) `scores` over the edges that share each of the (E,) `targets`."""
    zeros, indices = (
        scores.new_zeros(node_count, scores.shape[1]),
        targets[:, None].expand_as(scores),
    )
    maxima = zeros.scatter_reduce(0, indices, scores.detach(), "amax", include_self=False)
    weights = (scores - maxima.gather(0, indices)).exp()
    return weights / zeros.scatter_add(0, indices, weights).gather(0, indices)
