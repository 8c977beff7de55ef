from conftest import write_jsonl
from sklearn.feature_extraction import FeatureHasher

from fedevent.data.messages import read_messages
from fedevent.data.posts import UNLABELED, add_normalized_text, build_unique_posts, hash_tokens


def test_duplicates_are_merged_and_keep_a_label_only_if_they_agree(tmp_path):
    rows = [("b", "x"), ("RT @u: b", None), ("a", "x"), ("a", "y"), ("http://t.co/x", "x")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "event": e} for t, e in rows])
    posts, post_indices = build_unique_posts(add_normalized_text(read_messages(path)))
    assert posts.texts.tolist() == ["a", "b"]
    assert post_indices.tolist() == [1, 1, 0, 0]  # a URL alone is not a post
    assert posts.events.tolist() == [UNLABELED, 0]


def test_tokens_have_the_columns_that_stored_models_were_trained_on():
    tokens = [["flood", "洪水", "flood", "a b"], [], ["lũ"]]
    expected = FeatureHasher(2**24, input_type="string", alternate_sign=False).transform(tokens)
    assert (hash_tokens(tokens) != expected.sign()).nnz == 0
