"""Assign default ids, and block numbers in date order."""

import logging
import time

import numpy as np
import pandas as pd

MAX_FUTURE_SECONDS = 2 * 86_400  # exceeds any clock skew or wrong time zone

logger = logging.getLogger(__name__)


def assign_ids_and_blocks(messages: pd.DataFrame, *, history_days: int = 1) -> pd.DataFrame:
    """Fill a missing `id` with the row index, and a missing `block` from `day`.

    Each day is a block, except that block 0 takes the first `history_days`, up to half of all.
    An undated row takes the block of the row before it. Without any time, all rows are block 0.
    """
    messages = _clear_future_times(_fill_ids(messages), messages["time"])
    if messages["block"].notna().all():
        return messages.astype({"block": np.int64})
    days, day_indices = np.unique(_fill_days(messages), return_inverse=True)
    history_day_count = max(1, min(history_days, len(days) // 2))
    return messages.assign(block=np.maximum(0, day_indices + 1 - history_day_count))


def merge_blocks(
    messages: pd.DataFrame, stored: pd.DataFrame, *, history_days: int = 1
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `messages` with ids and blocks, and `stored` with its blocks renumbered to match.

    A stored day keeps its block, and a new day is inserted in date order. An input without any
    time becomes the last block, but a single undated message joins the latest day. A message whose
    `key` is stored keeps the stored block.
    If `history_days` exceeds 1, a labeled block 0 stays first and takes all earlier days.
    """
    if stored.empty:
        return assign_ids_and_blocks(messages, history_days=history_days), stored
    is_undated_block = len(messages) > 1 and messages["time"].isna().all()
    messages = _clear_future_times(
        _fill_ids(messages), pd.concat([stored["time"], messages["time"]])
    )
    if messages["block"].notna().all():
        return messages.astype({"block": np.int64}), stored

    days = _fill_days(messages).fillna(np.inf if is_undated_block else stored["day"].max())
    days = days.fillna(np.inf)
    history = stored[stored["block"] == 0]
    is_training_history = history_days > 1 and history["event"].notna().any()
    history_start = -np.inf if is_training_history else history["day"].min()
    blocks = (
        messages["key"]
        .map(stored.groupby("key")["block"].first())
        .fillna(days.map(stored.groupby("day")["block"].max()))
        .astype(float)
    )
    blocks = blocks.mask(blocks.isna() & days.between(history_start, history["day"].max()), 0)

    # Append a block for each new day, then permute the block numbers into date order.
    new_days = np.unique(days[blocks.isna()])
    new_blocks = stored["block"].max() + 1 + np.arange(len(new_days))
    blocks = blocks.fillna(days.map(pd.Series(new_blocks, new_days))).astype(np.int64)
    stored_days = stored.groupby("block")["day"].median().ffill().fillna(-np.inf)
    block_days = pd.concat([stored_days, pd.Series(new_days, new_blocks)])
    renumbering = pd.Series(block_days.index, block_days.sort_values(kind="stable").index)
    return (
        messages.assign(block=blocks.map(renumbering)),
        stored.assign(block=stored["block"].map(renumbering)),
    )


def _fill_ids(messages: pd.DataFrame) -> pd.DataFrame:
    ids = messages["id"]
    return messages.assign(id=ids.where(ids.notna(), messages.index.astype(object)))


def _fill_days(messages: pd.DataFrame) -> pd.Series:
    return messages["day"].astype(float).ffill().bfill()


def _clear_future_times(messages: pd.DataFrame, stream_times: pd.Series) -> pd.DataFrame:
    """Set future times to NaN, unless they are the majority of `stream_times` (synthetic data)."""
    limit = time.time() + MAX_FUTURE_SECONDS
    is_future = messages["time"] > limit
    if not is_future.any() or 2 * (stream_times > limit).sum() > stream_times.count():
        return messages
    logger.warning(
        "Ignoring 'created_at' of %d message(s) because it is in the future. The first has id %r.",
        is_future.sum(),
        messages["id"][is_future].iloc[0],
    )
    return messages.assign(
        time=messages["time"].mask(is_future), day=messages["day"].mask(is_future)
    )
