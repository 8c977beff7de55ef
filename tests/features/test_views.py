import numpy as np
import pytest
from post_views import build_views_and_links

from fedevent.data.posts import Posts
from fedevent.features.graph import PairFeatures, build_graph
from fedevent.features.views import PostLinks, PostViews
from fedevent.training.synthetic import generate_synthetic_blocks


def test_smoother_equals_leave_one_out_ridge_regression():
    rng, size, ridge = np.random.default_rng(0), 12, 0.7
    ((posts, vectors),) = generate_synthetic_blocks(1, rng)
    graph = build_graph(posts[np.arange(size)], vectors[:size])
    pairs = PairFeatures(*graph.pair_features.double().numpy())
    kernel = pairs.semantic + pairs.terms**2 + pairs.char_ngrams**2 + pairs.coherent_terms**2
    targets, expected = rng.normal(size=size), []
    for row in range(size):
        others = np.arange(size) != row
        gram = kernel[others][:, others] + ridge * np.eye(size - 1)
        expected.append(kernel[row, others] @ np.linalg.solve(gram, targets[others]))
    links = PostLinks.from_graph(graph, np.ones((size, size), np.float32), ridge)
    np.testing.assert_allclose(links.smoother @ targets, expected, atol=1e-5)
    np.testing.assert_allclose(links.adjacency.sum(axis=1), 1, rtol=1e-6)
    assert not links.adjacency.diagonal().any()
    assert not links.probabilities.diagonal().any()


def test_neighbor_links_are_averaged():
    _, links = build_views_and_links()
    assert links.average_neighbor_links() == pytest.approx([0.1, 0.3, 0.5, 0.7, 0.9, 0.5])


def test_views_center_vectors_and_impute_the_median_time():
    times = np.array([3600, np.nan, 5 * 3600])
    posts = Posts.from_texts("abc", [[]] * 3, [[]] * 3, times, np.zeros(3, int))
    vectors = np.array([[1, 0], [4, 4], [1, -4]], np.float32)
    views = PostViews.from_posts(posts, vectors, np.array([1, 0], np.float32), np.zeros(3))
    assert views.hours.tolist() == [0, 2, 4]
    assert views.rows["centered"][0].tolist() == [-1, 0]
    assert views.rows["absolute"][1] == pytest.approx([0.6, 0.8])
