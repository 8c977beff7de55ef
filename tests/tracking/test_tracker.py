"""The tracker's decisions, given scripted probabilities."""

from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest

from fedevent.common.detection_config import DetectionConfig
from fedevent.tracking.tracker import EventTracker


class ScriptedMatcher:
    """A text's first letter is its topic. `probabilities` has sorted pairs of topics as keys."""

    def __init__(self, probabilities=(), **settings):
        self.probabilities = dict(probabilities)
        self.config = DetectionConfig(match_threshold=0.5, story_threshold=0.2, **settings)

    def build_profiles(self, messages, clusters):
        return messages["normalized_text"].str[0].groupby(clusters).agg(list).to_dict()

    def match_profiles(self, current, recent):
        """Within one block, pair only the clusters that are not singletons."""
        topics = {c: posts[0] for profiles in (current, *recent) for c, posts in profiles.items()}
        clusters = [cluster for cluster, posts in current.items() if len(posts) > 1]
        pairs = [*product(current, topics.keys() - current.keys()), *permutations(clusters, 2)]
        keys = ["".join(sorted(topics[cluster] for cluster in pair)) for pair in pairs]
        rows = [
            (*pair, self.probabilities.get(key, 0.9 * (key[0] == key[1])))
            for pair, key in zip(pairs, keys, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["cluster", "other", "probability"])
        return table.sort_values("probability", ascending=False, kind="stable")


def track_topics(tracker, topics, stored_events=(), fixed_rows=(), first_index=0):
    """Track a block with one post for each letter of `topics`, clustered by letter."""
    texts = [f"{topic}{row}" for row, topic in enumerate(topics, first_index)]
    block = pd.DataFrame({"normalized_text": texts})
    events = pd.Series(stored_events, dtype=float)
    block = block.assign(event=events, story=events, confidence=np.nan, time=np.nan)
    block = block.assign(language="en", is_encoded=True, corrected=False)
    block.index += first_index
    clusters = block.assign(cluster=pd.factorize(np.array(list(topics)))[0], confidence=0.7)
    return tracker.track_block(block.assign(is_fixed=block.index.isin(fixed_rows)), clusters)


def track_blocks(matcher, blocks, column="event"):
    tracker = EventTracker(matcher, 0)
    results = [
        track_topics(tracker, topics, first_index=100 * rank) for rank, topics in enumerate(blocks)
    ]
    return [block[column].fillna(-1).tolist() for block in results]


def test_events_keep_their_ids_and_new_ones_are_numbered_by_size():
    events = track_blocks(ScriptedMatcher(), ["aabbb", "ccaa", "bb"])
    assert events == [[1, 1, 0, 0, 0], [2, 2, 1, 1], [0, 0]]


@pytest.mark.parametrize(("max_inactive_blocks", "expected"), [(2, 2), (3, 0)])
def test_inactive_event_ends(max_inactive_blocks, expected):
    matcher = ScriptedMatcher(max_inactive_blocks=max_inactive_blocks)
    assert track_blocks(matcher, ["aa", "bb", "bb", "aa"])[-1] == [expected] * 2


@pytest.mark.parametrize(("probability", "event", "story"), [(0.6, 0, 0), (0.3, 1, 0), (0.1, 1, 1)])
def test_probability_decides_between_event_story_and_neither(probability, event, story):
    matcher = ScriptedMatcher({"ab": probability})
    assert track_blocks(matcher, ["aa", "bb"])[1] == [event] * 2
    assert track_blocks(matcher, ["aa", "bb"], "story")[1] == [story] * 2


def test_story_spans_one_block_and_outlasts_its_first_event():
    matcher = ScriptedMatcher({"ab": 0.3, "bc": 0.3}, max_inactive_blocks=1)
    stories = track_blocks(matcher, ["aaabbdd", "bb", "cc"], "story")
    assert stories == [[0] * 5 + [2] * 2, [0, 0], [0, 0]]


def test_only_the_most_probable_cluster_continues_an_event():
    matcher = ScriptedMatcher({"ab": 0.6})
    assert track_blocks(matcher, ["aa", "bbaa"])[1] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (["aa", "ab"], [[0, 0], [0, -1]]),
        (["ab", "aa"], [[0, -1], [0, 0]]),
        (["a", "a", "a"], [[0], [0], [0]]),
        (["a", "a"], [[-1], [-1]]),  # one pair of singletons is too little evidence
        (["a", "b", "a", "a"], [[0], [-1], [0], [0]]),
        (["aa", "aac"], [[0, 0], [0, 0, -1]]),  # its own block has already rejected c
        (["aa", "c"], [[0, 0], [0]]),
    ],
)
def test_singleton_joins_an_event_of_a_neighboring_block(blocks, expected):
    assert track_blocks(ScriptedMatcher({"ac": 0.6}), blocks) == expected


def test_confidence_of_a_singleton_is_its_match_probability():
    confidence = track_blocks(ScriptedMatcher(), ["aab", "a"], "confidence")
    assert confidence == [[0.7, 0.7, -1], [0.9]]


@pytest.mark.parametrize(
    ("topics", "stored_events", "fixed_rows", "expected"),
    [
        ("aaaaaa", [3, 3, 4, 4, 4], [], [4] * 6),
        ("aabbb", [3] * 5, [], [5, 5, 3, 3, 3]),
        ("aaaaaa", [3, 3, 4, 4, 4], [0], [3] * 6),
        ("aaaaaa", [3, 3, 4, 4, 4], range(5), [3, 3, 4, 4, 4, 4]),
        ("aab", [3, 3, 3], [], [3, 3, -1]),
    ],
)
def test_stored_events_are_revised_unless_fixed(topics, stored_events, fixed_rows, expected):
    block = track_topics(EventTracker(ScriptedMatcher(), 5), topics, stored_events, fixed_rows)
    assert block["event"].fillna(-1).tolist() == expected
