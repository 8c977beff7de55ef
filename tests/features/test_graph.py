import math

import numpy as np
import pytest
import torch
from conftest import write_jsonl

from fedevent.data.messages import read_messages
from fedevent.data.posts import add_normalized_text, build_unique_posts
from fedevent.features.graph import PairFeatures, build_graph
from fedevent.training.synthetic import generate_synthetic_blocks


def test_optional_fields_enter_the_pair_features(tmp_path):
    rows = [
        {"text": "a", "user": "Ann", "created_at": "2024-01-01T01:00"},
        {"text": "b @ann", "entities": ["Hanoi"], "created_at": "2024-01-01T01:00"},
        {"text": "c", "hashtags": ["hanoi"], "created_at": "2024-01-01T09:00"},
    ]
    messages = add_normalized_text(read_messages(write_jsonl(tmp_path / "a.jsonl", rows)))
    graph = build_graph(build_unique_posts(messages)[0], np.eye(3, dtype=np.float32))
    pairs = PairFeatures(*graph.pair_features)
    assert pairs.semantic[0].tolist() == pytest.approx([1, -0.5, -0.5])  # centered on the block
    assert pairs.users[0].tolist() == pytest.approx([1, 1, 0])
    assert pairs.tags[1].tolist() == pytest.approx([0, 1, 1])
    # The times rank at 1/3, 1/3 and 5/6, and a gap g gives 1 - 2 sqrt(g).
    assert pairs.time_rank[0].tolist() == pytest.approx([1, 1, 1 - 2 * math.sqrt(0.5)])
    assert pairs.time_gap[0].tolist() == pytest.approx([1, 1, 1 - math.log(1 + 8) / 4])


def test_node_embeddings_preserve_cosines_with_minimal_width():
    ((posts, vectors),) = generate_synthetic_blocks(1, np.random.default_rng(0), dimensions=6)
    graph = build_graph(posts, np.tile(vectors, 20).astype(np.float32))
    embeddings = graph.node_embeddings[0]
    assert embeddings.shape == (len(posts), 6)
    torch.testing.assert_close(embeddings @ embeddings.T, graph.pair_features[0], atol=1e-3, rtol=0)
