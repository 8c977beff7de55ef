"""Message streams with known clusters, so that tests of state do not depend on model quality."""

import pandas as pd
from conftest import WORDS


def build_stream(counts_by_day, start="09:00"):
    """Return posts 7 minutes apart from `{day of March 2024: {topic: count}}`.

    A topic, 0 to 9, is also the label. Its posts share five words that no other topic has.
    """
    rows = []
    for day, counts in counts_by_day.items():
        posts = sorted((index, topic) for topic, count in counts.items() for index in range(count))
        for position, (index, topic) in enumerate(posts):
            time = pd.Timestamp(f"2024-03-{day:02} {start}") + pd.Timedelta(minutes=7 * position)
            rows.append(
                {
                    "id": f"{day}-{topic}-{index}",
                    "created_at": time.isoformat(),
                    "text": " ".join([*WORDS[50 * topic : 50 * topic + 5], WORDS[500 + index]]),
                    "event": topic,
                }
            )
    return pd.DataFrame(rows)


def cluster_by_label(cluster_block, blocks):
    """A `mapper` whose clusters are the labels. Unlabeled messages form one cluster."""
    for block in blocks:
        clusters, _ = pd.factorize(block["label"], use_na_sentinel=False)
        yield block[["normalized_text"]].assign(
            cluster=clusters, confidence=1.0, language="en", is_encoded=True
        )


def get_topic_events(detector):
    """Return the set of events that each topic's messages have, with -1 for none."""
    messages = detector.timeline_.messages
    events = messages["event"].fillna(-1).groupby(messages["label"].astype(int))
    return {topic: set(values) for topic, values in events}


def get_topic_trends(detector):
    """Return the trend of each topic, which must have exactly one event."""
    trends = detector.events().set_index("event")["trend"]
    return {topic: trends[event] for topic, (event,) in get_topic_events(detector).items()}
