"""Generate a labeled input of any size from a real stream."""

import numpy as np
import pandas as pd

HASHTAG = "#everywhere"


def resize_stream(
    stream: pd.DataFrame, message_count: int, block_size: int | None, add_hashtag: bool
) -> pd.DataFrame:
    """Return the first `message_count` messages of `stream`, cycling through it as needed.

    Each later cycle has later times and new event labels. Its posts are spliced from halves of two
    posts of one event, because duplicates would be merged before detection.
    """
    rng, rows = np.random.default_rng(0), np.arange(message_count)
    stream = stream.sort_values(["block", "time"], kind="stable", ignore_index=True)
    cycle_indices, source_rows = np.divmod(rows, len(stream))
    messages = stream.iloc[source_rows].reset_index(drop=True)
    events = stream["event"].fillna("")
    event_rows = events.groupby(events).indices
    texts = messages["text"].tolist()
    for row in rows[len(stream) :]:
        other_text = stream["text"].iat[rng.choice(event_rows[events.iat[source_rows[row]]])]
        texts[row] = _split_in_half(texts[row])[0] + _split_in_half(other_text)[1]
    time_span = stream["time"].max() - stream["time"].min() + 1
    return messages.assign(
        id=rows,
        key=None,
        text=[
            f"{text} {HASHTAG}" if add_hashtag and not row % 5 else text
            for row, text in enumerate(texts)
        ],
        event=messages["event"].astype("string") + "/" + cycle_indices.astype(str),
        block=rows // (block_size or message_count),
        time=messages["time"] + cycle_indices * time_span,
    )


def _split_in_half(text: str) -> tuple[str, str]:
    """Split `text` at the last space before its middle, or else at the middle."""
    middle = len(text) // 2
    split_index = text.rfind(" ", 0, middle) + 1 or middle
    return text[:split_index], text[split_index:]
