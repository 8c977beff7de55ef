import numpy as np
import pytest
from conftest import LABELED_MESSAGES_A, write_jsonl
from typer.testing import CliRunner

from fedevent.embedders.registry import load_embedder
from fedevent.errors import FedEventError
from mctm.cli import app
from mctm.posts import compute_neighbor_scatter, pretrain_on_posts
from mctm.recipe import read_post_recipe

TEXTS = [message["text"] for message in LABELED_MESSAGES_A]


@pytest.fixture
def posts_path(tmp_path):
    return write_jsonl(tmp_path / "posts.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def recipe(tiny_bert):
    return read_post_recipe("default", {"backbone": tiny_bert})


def test_scatter_uses_only_mutual_neighbors():
    # The pairs differ by (0, 2) and (0, 4). The last row's nearest neighbor is the first.
    vectors = np.array([[9, 1], [9, -1], [-9, 2], [-9, -2], [9, 9]], np.float32)
    np.testing.assert_allclose(compute_neighbor_scatter(vectors, 1), [[0, 0], [0, 10]])


def test_command_trains_a_plugin_that_whitens_neighbor_differences(posts_path, tiny_bert, tmp_path):
    arguments = ["train", posts_path, "--out", tmp_path / "model", "--backbone", tiny_bert]
    assert CliRunner().invoke(app, [*map(str, arguments)]).exit_code == 0
    plugin, backbone = load_embedder(f"mctm:{tmp_path / 'model'}"), load_embedder(tiny_bert)
    vectors = plugin.embed(TEXTS)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    plugin_variances, backbone_variances = (
        np.linalg.eigvalsh(compute_neighbor_scatter(rows, 10))
        for rows in (vectors, backbone.embed(TEXTS))
    )
    assert plugin_variances[-1] / plugin_variances.sum() < (
        backbone_variances[-1] / backbone_variances.sum() / 1.5
    )


def test_retraining_changes_the_fingerprint_only_with_the_recipe(posts_path, recipe, tmp_path):
    fingerprints = []
    for ridge in 1, 1, 2:
        pretrain_on_posts(posts_path, tmp_path, recipe.model_copy(update={"ridge": ridge}))
        fingerprints.append(load_embedder(f"mctm:{tmp_path}").fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    (tmp_path / "projection.safetensors").unlink()
    with pytest.raises(FedEventError, match=r"lacks projection\.safetensors"):
        load_embedder(f"mctm:{tmp_path}")


@pytest.mark.parametrize("name", ["mctm.json", "mctm-posts.json", "projection.safetensors"])
def test_other_files_are_not_replaced(posts_path, recipe, tmp_path, name):
    write_jsonl(tmp_path / name, ["foreign"])
    with pytest.raises(FedEventError, match=f"Refusing to replace .*{name}"):
        pretrain_on_posts(posts_path, tmp_path, recipe)


def test_too_few_distinct_posts_are_rejected(recipe, tmp_path):
    path = write_jsonl(tmp_path / "posts.jsonl", [{"text": text} for text in TEXTS[:10] * 2])
    with pytest.raises(FedEventError, match=r"neighbor-count=10, but .* has 10"):
        pretrain_on_posts(path, tmp_path, recipe)


def test_projected_backbone_is_rejected(posts_path, tmp_path):
    with pytest.raises(FedEventError, match="'mctm' was trained on posts"):
        pretrain_on_posts(posts_path, tmp_path, read_post_recipe("default+backbone=mctm"))


def test_setting_for_triples_is_rejected():
    with pytest.raises(FedEventError, match="Unknown setting 'steps'"):
        read_post_recipe("default+steps=5")
