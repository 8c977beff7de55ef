import pandas as pd
import pytest

from fedevent.errors import FedEventError
from fedevent.metrics import score_predictions


def build_table(events, blocks=1, chatter=False):
    return pd.DataFrame(
        {"id": range(len(events)), "block": blocks, "event": events, "chatter": chatter}
    )


def test_messages_in_no_event_count_as_events_of_one():
    # Labels have 1 bit and the clusters 1.5, all of the first shared: NMI = 1 / 1.25.
    # One of the two true pairs is found, and chance would find 1/3: ARI = (2/3) / (7/6).
    mean = score_predictions(build_table([0, 0, None, None]), build_table(list("aabb")))["mean"]
    assert (mean["nmi"], mean["ari"]) == pytest.approx((0.8, 4 / 7))


def test_blocks_weigh_alike_and_unlabelled_messages_are_left_out():
    blocks = [1] * 7 + [2] * 4
    labels = build_table([*"aaabbb", None, *"aabb"], blocks)
    scores = score_predictions(
        build_table([0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2], blocks).iloc[::-1], labels
    )
    assert [(row["messages"], row["ami"]) for row in scores["blocks"]] == [(6, 1), (4, 0)]
    assert scores["mean"]["ami"] == 0.5


def test_leaving_out_hard_messages_is_refused():
    with pytest.raises(FedEventError, match=r"1 labelled messages .* have no prediction"):
        score_predictions(build_table([0, 0, 1]), build_table(list("aabb")))


def test_an_unknown_id_is_refused():
    with pytest.raises(FedEventError, match="the id"):
        score_predictions(build_table([0, 0, 1]), build_table(list("aa")))


def test_f1_counts_chatter_and_excludes_unlabeled_messages():
    # Precision is (2/3 + 2/3 + 0 + 1) / 4 = 7/12, and recall (2/3 + 2/3 + 0 + 1) / 4 = 7/12.
    labels = build_table([*"aaab", None, None, None], chatter=[False] * 4 + [True, True, False])
    predictions = build_table([0, 0, None, 1, 0, None, 1]).assign(story=0)
    mean = score_predictions(predictions, labels)["mean"]
    assert mean["f1"] == pytest.approx(7 / 12)
    assert mean["ami"] == score_predictions(predictions[:4], labels[:4])["mean"]["ami"]


def test_mean_f1_excludes_block_zero_and_blocks_without_true_events():
    blocks = [0, 0, 1, 1, 2, 3]
    labels = build_table([*"aabb", None, "c"], blocks, [False] * 4 + [True, False])
    predictions = build_table([None, None, 1, 2, 3, 4], blocks)
    scores = score_predictions(predictions, labels)
    assert {row["block"]: row["f1"] for row in scores["blocks"]} == {0: 0, 1: 2 / 3, 3: 1}
    assert scores["blocks"][-1]["ami"] is None
    assert scores["mean"]["f1"] == pytest.approx(5 / 6)
    assert score_predictions(build_table([0, 0], 0), labels)["mean"]["f1"] == 1


def test_chatter_without_prediction_is_refused():
    labels = build_table(["a", "a", None], chatter=[False, False, True])
    with pytest.raises(FedEventError, match="have no prediction"):
        score_predictions(build_table([0, 0]), labels)
