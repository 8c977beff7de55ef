"""Event F1, NMI, AMI and ARI for each block, and their means."""

from typing import Any, TypedDict

import numpy as np
import pandas as pd
from sklearn.metrics import (
    adjusted_mutual_info_score,
    adjusted_rand_score,
    normalized_mutual_info_score,
)

from fedevent.errors import FedEventError

METRICS = {
    "nmi": normalized_mutual_info_score,
    "ami": adjusted_mutual_info_score,
    "ari": adjusted_rand_score,
}
SCORE_NAMES = ("f1", *METRICS)


class ClusteringScores(TypedDict):
    """`mean` is unweighted, and is None if no block was scored. An undefined score is None."""

    mean: dict[str, float | None] | None
    blocks: list[dict[str, Any]]


def get_labeled_mask(messages: pd.DataFrame) -> pd.Series:
    """Return which of `messages` have an `event` or are labeled as `chatter`."""
    return messages["event"].notna() | messages["chatter"]


def compute_event_f1(true_events: pd.Series, predicted_events: pd.Series) -> float:
    """Return the B-cubed F1 of one block. A missing value means no event.

    Precision is the mean over the messages with a predicted event, and recall over those with a
    true event. A message with only one of the two contributes 0.
    """
    true_codes, predicted_codes = pd.factorize(true_events)[0], pd.factorize(predicted_events)[0]
    has_true, has_predicted = true_codes >= 0, predicted_codes >= 0
    pairs = np.column_stack([true_codes, predicted_codes])[has_true & has_predicted]
    if not len(pairs):
        return 0.0
    cells, overlaps = np.unique(pairs, axis=0, return_counts=True)
    true_sizes = np.bincount(true_codes[has_true])[cells[:, 0]]
    predicted_sizes = np.bincount(predicted_codes[has_predicted])[cells[:, 1]]
    precision = (overlaps**2 / predicted_sizes).sum() / has_predicted.sum()
    recall = (overlaps**2 / true_sizes).sum() / has_true.sum()
    return float(2 * precision * recall / (precision + recall))


def score_predictions(predictions: pd.DataFrame, messages: pd.DataFrame) -> ClusteringScores:
    """Score each predicted block that has a true event. Unlabeled messages are excluded.

    The mean F1 excludes block 0 if a later block is scored.
    """
    blocks = [
        {"block": int(block), **_score_block(rows)}
        for block, rows in _join_labels(predictions, messages).groupby("block")
        if rows["label"].notna().any()
    ]
    if not blocks:
        return {"mean": None, "blocks": []}
    table = pd.DataFrame(blocks).set_index("block")[list(SCORE_NAMES)].astype(float)
    if (table.index > 0).any():
        table["f1"] = table["f1"].where(table.index > 0)
    mean = {name: None if pd.isna(value) else value for name, value in table.mean().items()}
    return {"mean": mean, "blocks": blocks}


def _score_block(rows: pd.DataFrame) -> dict[str, float | None]:
    """Return the F1 of `rows`, and the other scores of the rows with a true event.

    `messages` is the count of those rows, and `noise` the fraction with no predicted event.
    `METRICS` need two rows, and treat a row with no predicted event as a singleton cluster.
    """
    members = rows.dropna(subset="label")
    count = len(members)
    labels, clusters = pd.factorize(members["label"])[0], pd.factorize(members["event"])[0]
    noise = float(np.mean(clusters < 0))
    clusters = np.where(clusters < 0, count + np.arange(count), clusters)
    return {
        "messages": count,
        "noise": noise,
        "f1": compute_event_f1(rows["label"], rows["event"]),
        **{
            name: float(metric(labels, clusters)) if count > 1 else None
            for name, metric in METRICS.items()
        },
    }


def _join_labels(predictions: pd.DataFrame, messages: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions of labeled messages, with their `label` and any missing `block`."""
    if predictions["id"].isna().all() and len(predictions) == len(messages):
        predictions = predictions.assign(id=messages["id"].to_numpy())
    if predictions["block"].notna().all() and _count_earlier_uses(messages["id"]).any():
        messages = messages[messages["block"].isin(predictions["block"])]  # ids restart by block
    message_keys, prediction_keys = (
        pd.MultiIndex.from_arrays([table["id"].map(str), _count_earlier_uses(table["id"])])
        for table in (messages, predictions)
    )
    rows = message_keys.get_indexer(prediction_keys)
    if (rows < 0).any():
        unknown_id = predictions["id"].iloc[np.argmin(rows)]
        raise FedEventError(f"No message in the labelled file is left for the id {unknown_id!r}.")
    matched = messages.iloc[rows].set_axis(predictions.index)
    skipped = messages[~message_keys.isin(prediction_keys) & get_labeled_mask(messages)]
    if len(skipped := skipped[skipped["block"].isin(matched["block"])]):
        raise FedEventError(
            f"{len(skipped)} labelled messages in the scored blocks have no prediction, such as "
            f"id {skipped['id'].iloc[0]!r}. Give each a row, with a null event if it is in none."
        )
    block = predictions["block"].where(predictions["block"].notna(), matched["block"])
    return predictions.assign(label=matched["event"], block=block)[get_labeled_mask(matched)]


def _count_earlier_uses(ids: pd.Series) -> pd.Series:
    """Count each id's earlier uses, so that repeated ids match in order."""
    return ids.groupby(ids.map(str)).cumcount()
