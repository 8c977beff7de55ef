import math

import numpy as np
import torch

from fedevent.data.posts import Posts
from fedevent.features.graph import build_graph
from fedevent.models.link_gat import EdgeFeatureAttention, LinkGAT
from fedevent.training.synthetic import generate_synthetic_blocks


def test_attention_is_a_softmax_over_the_edges_of_each_post():
    posts = Posts.from_texts("ab", [[]] * 2, [[]] * 2, np.zeros(2), np.zeros(2, int))
    graph = build_graph(posts, np.eye(2, dtype=np.float32))
    hop = EdgeFeatureAttention()
    hop.score = torch.nn.Linear(10, 1).requires_grad_(False)
    hop.score.weight.zero_()[0, -1] = math.log(3)  # a self-loop has weight 3, the other edge 1
    (propagated,) = hop(graph, [torch.eye(2)])
    torch.testing.assert_close(propagated, torch.tensor([[3.0, 1], [1, 3]]) / math.sqrt(10))


def test_chunked_inference_equals_the_training_forward_pass():
    blocks = generate_synthetic_blocks(15, np.random.default_rng(0))
    graph = build_graph(*max(blocks, key=lambda block: len(block[0])))
    assert len(graph) > 256  # more than one chunk
    model = LinkGAT()
    logits = model(graph, model.propagate_embeddings(graph), torch.arange(len(graph)), slice(None))
    probabilities = model.predict_probabilities(graph).fill_diagonal_(0)
    torch.testing.assert_close(probabilities, logits.detach().sigmoid().fill_diagonal_(0))
    logits.sum().backward()
    assert all(hop.score[0].weight.grad.abs().sum() > 0 for hop in model.hops)
