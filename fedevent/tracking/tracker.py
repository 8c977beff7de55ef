"""Give each block's clusters event and story ids that continue from the preceding blocks."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedevent.clustering.clusterers import compute_group_modes
from fedevent.clustering.profiles import Profiles
from fedevent.detection.matcher import PROFILE_COLUMNS, ClusterMatcher


class _Pair(NamedTuple):
    """A row of `match_profiles`. Events keep their ids. Clusters and singletons are negative."""

    cluster: int
    other: int
    probability: float


class _Groups(NamedTuple):
    """Row indices, and the number of the cluster or singleton that each belongs to."""

    rows: np.ndarray
    labels: np.ndarray


class _Block:
    """A block's `messages`, with arrays of its columns: indexing a wide frame is slow."""

    def __init__(self, messages: pd.DataFrame) -> None:
        self.messages = messages
        self.texts = messages["normalized_text"].to_numpy(object)
        self.events = messages["event"].to_numpy(float, copy=True)
        self.profiles: Profiles | None = None  # of its events, built on first use

    @cached_property
    def profile_inputs(self) -> np.ndarray:
        return self.messages.reindex(columns=PROFILE_COLUMNS).to_numpy(object)

    @cached_property
    def time_ranks(self) -> np.ndarray:
        return self.messages["time"].rank(na_option="top", pct=True).to_numpy()

    @property
    def is_free(self) -> np.ndarray:
        """The mask of the messages that may still gain an event."""
        return np.isnan(self.events) & ~self.messages["corrected"].to_numpy(bool)


class EventTracker:
    """Receives blocks in order, and remembers the events of the latest ones.

    A block is a slice of a timeline's messages with `normalized_text`, and with `is_fixed` for
    those whose `event` must not change. A story's id is that of its first event.
    """

    def __init__(self, matcher: ClusterMatcher, next_event_id: int) -> None:
        self.matcher, self.config, self.next_event_id = matcher, matcher.config, next_event_id
        self._blocks: deque[_Block] = deque(maxlen=self.config.max_inactive_blocks)
        self._stories: dict[float, float] = {}

    def track_block(self, block: pd.DataFrame, clusters: pd.DataFrame | None) -> pd.DataFrame:
        """Return a copy of `block` with the events of `clusters`, the result of `cluster_block`.

        An event's first posts are often alone in their blocks. So a post of a recent block may gain
        an event too, in the frame that was returned for that block. With `clusters` of None, a
        stored block is only remembered.
        """
        current = _Block(block.copy())
        if not np.isnan(current.events).all():
            self._stories |= block.groupby("event")["story"].first().to_dict()
        if clusters is not None:
            self._assign_events(current, clusters)
        self._blocks.appendleft(current)
        return current.messages

    def _assign_events(self, block: _Block, clusters: pd.DataFrame) -> None:
        rows = block.messages.index.get_indexer(clusters.index)
        for name, dtype in ("language", object), ("is_encoded", bool):
            _write_column(block.messages, name, rows, clusters[name].to_numpy(dtype))
        labels, confidence = -1 - clusters["cluster"].to_numpy(), clusters["confidence"].to_numpy()
        is_fixed = block.messages["is_fixed"].to_numpy(bool)
        is_clustered = clusters["cluster"].duplicated(keep=False).to_numpy()
        is_clustered = is_clustered | np.asarray(clusters.get("is_event", False))
        clustered = _Groups(rows[is_clustered], labels[is_clustered])
        is_candidate = ~is_clustered & ~is_fixed[rows]
        singletons = self._select_singletons(
            block.texts[rows[is_candidate]], confidence[is_candidate], labels.min() - 1
        )
        groups = _Groups(
            np.r_[clustered.rows, rows[is_candidate][singletons.rows]],
            np.r_[clustered.labels, singletons.labels],
        )
        events = _inherit_events(
            block.events[clustered.rows], is_fixed[clustered.rows], clustered.labels
        )
        probabilities: dict[int, float] = {}
        if len(groups.rows):
            pairs, previous = self._score_groups(block, groups)
            sizes = Counter(sorted(clustered.labels.tolist(), reverse=True))
            self._assign_clusters(sizes, [pair for pair in pairs if pair.cluster in sizes], events)
            probabilities = self._match_singletons(pairs, sizes, events)
            self._match_recent_singletons(pairs, sizes, previous, events, probabilities)
            self._revise_recent_blocks(previous, events, probabilities)
        assigned, scores = np.full((2, len(is_fixed)), np.nan)
        assigned[groups.rows] = _map_values(groups.labels, events)
        scores[groups.rows] = _map_values(groups.labels, probabilities)
        is_scored = is_clustered & pd.notna(confidence)
        scores[rows[is_scored]] = confidence[is_scored]
        rows = rows[~is_fixed[rows]]
        self._write_events(block, rows, assigned[rows], scores[rows])

    def _select_singletons(
        self, texts: np.ndarray, priorities: np.ndarray, first_label: int
    ) -> _Groups:
        """Label the distinct `texts` of the highest priority, downward. Copies share a label."""
        codes = pd.factorize(texts, sort=True)[0]
        order = np.lexsort([-codes, -priorities])
        ranks = pd.factorize(codes[order])[0]
        is_selected = ranks < self.config.max_tracked_singletons
        return _Groups(order[is_selected], first_label - ranks[is_selected])

    def _score_groups(self, block: _Block, groups: _Groups) -> tuple[list[_Pair], _Groups]:
        """Return the pairs that may match, and the singletons among all recent blocks' rows."""
        recent, previous = [], _Groups(np.empty(0, int), np.empty(0, int))
        for other in self._blocks:
            if len(rows := np.flatnonzero(~np.isnan(other.events))):
                other.profiles = other.profiles or self._build_profiles(
                    other.profile_inputs[rows], other.events[rows].astype(int)
                )
                recent.append(other.profiles)
        if self._blocks:
            columns = (
                (other.texts, other.time_ranks - age, other.is_free, other.profile_inputs)
                for age, other in enumerate(self._blocks)
            )
            texts, priorities, is_free, inputs = map(np.concatenate, zip(*columns, strict=True))
            rows, labels = self._select_singletons(
                texts[is_free], priorities[is_free], groups.labels.min() - 1
            )
            previous = _Groups(np.flatnonzero(is_free)[rows], labels)
            if len(rows):
                recent.append(self._build_profiles(inputs[previous.rows], labels))
        current = self._build_profiles(block.profile_inputs[groups.rows], groups.labels)
        table = self.matcher.match_profiles(current, recent)
        threshold = min(self.config.match_threshold, self.config.story_threshold)
        pairs = map(_Pair, *(table[name].tolist() for name in _Pair._fields), strict=True)
        return [pair for pair in pairs if pair.probability > threshold], previous

    def _build_profiles(self, inputs: np.ndarray, labels: np.ndarray) -> Profiles:
        messages = pd.DataFrame(inputs, columns=PROFILE_COLUMNS, dtype=object)
        return self.matcher.build_profiles(messages, labels)

    def _assign_clusters(
        self, sizes: Counter[int], pairs: list[_Pair], events: dict[int, float]
    ) -> None:
        """Give each cluster of `sizes` a recent event or a new one, and that event a story.

        Matching is one to one: the block's own graph has already kept its clusters apart. A new
        event takes the story of the most similar event, or else starts its own.
        """
        related = defaultdict(list)
        for cluster, other, probability in pairs:
            if probability > self.config.story_threshold:
                related[cluster].append(other)
            is_match = other >= 0 and probability > self.config.match_threshold
            if is_match and other not in events.values():
                events.setdefault(cluster, other)
        for cluster, _ in sizes.most_common():
            if cluster not in events:
                events[cluster] = self._create_event()
            stories = (self._stories.get(events.get(other, other)) for other in related[cluster])
            story = next((story for story in stories if story is not None), events[cluster])
            self._stories.setdefault(events[cluster], story)

    def _match_singletons(
        self, pairs: list[_Pair], clusters: Counter[int], events: dict[int, float]
    ) -> dict[int, float]:
        """Add current singletons to `events`, and return their probabilities.

        Singletons start an event only if a current one matches several recent ones: among many
        unrelated posts, a single pair often matches by chance.
        """
        rejected = set(events.values())  # by the singleton's own graph, since its block has them
        matches = defaultdict[int, dict[int, float]](dict)
        for singleton, other, probability in pairs:
            is_match = probability > self.config.match_threshold and other not in rejected
            if is_match and singleton not in clusters:
                matches[singleton][other] = probability
        probabilities = {}
        for singleton, others in matches.items():
            known = [other for other in others if other >= 0 or other in events]
            if known:
                events[singleton] = events.get(known[0], known[0])
                probabilities[singleton] = others[known[0]]
            elif len(others) > 1:
                event = self._create_event()
                self._stories[event] = event
                events |= dict.fromkeys([singleton, *others], event)
                probabilities |= others | {singleton: max(others.values())}
        return probabilities

    def _match_recent_singletons(
        self,
        pairs: list[_Pair],
        clusters: Counter[int],
        previous: _Groups,
        events: dict[int, float],
        probabilities: dict[int, float],
    ) -> None:
        """Add to `events` and `probabilities` the `previous` singletons that match a new event."""
        singletons = set(previous.labels.tolist())
        rejected = {event for block in self._blocks for event in np.unique(block.events).tolist()}
        for cluster, other, probability in pairs:
            is_match = other in singletons and probability > self.config.match_threshold
            if is_match and cluster in clusters and events[cluster] not in rejected:
                events.setdefault(other, events[cluster])
                probabilities.setdefault(other, probability)

    def _revise_recent_blocks(
        self, previous: _Groups, events: dict[int, float], probabilities: dict[int, float]
    ) -> None:
        """Write the `events` that singletons of the recent blocks have gained."""
        gained = _map_values(previous.labels, events)
        confidence, rows = _map_values(previous.labels, probabilities), previous.rows
        for block in self._blocks:
            if (mask := (rows >= 0) & (rows < len(block.events)) & ~np.isnan(gained)).any():
                self._write_events(block, rows[mask], gained[mask], confidence[mask])
            rows = rows - len(block.events)

    def _create_event(self) -> int:
        self.next_event_id += 1
        return self.next_event_id - 1

    def _write_events(
        self, block: _Block, rows: np.ndarray, events: np.ndarray, confidence: np.ndarray
    ) -> None:
        block.events[rows], block.profiles = events, None
        _write_column(block.messages, "event", rows, events)
        _write_column(block.messages, "story", rows, _map_values(events, self._stories))
        confidence = np.where(np.isnan(events), np.nan, confidence)
        _write_column(block.messages, "confidence", rows, confidence)


def _inherit_events(
    stored_events: np.ndarray, is_fixed: np.ndarray, clusters: np.ndarray
) -> dict[int, float]:
    """Return the stored events of the clusters of a block that has been clustered before.

    A cluster with fixed messages takes their most frequent event. Any other stored event goes to
    the one cluster that has most of its messages.
    """
    if np.isnan(stored_events).all():
        return {}
    events = compute_group_modes(np.where(is_fixed, stored_events, np.nan), by=clusters)
    overlaps = pd.DataFrame({"cluster": clusters, "event": stored_events}).value_counts()
    for cluster, event in overlaps.index:
        if event not in events.values():
            events.setdefault(cluster, event)
    return events


def _map_values(keys: np.ndarray, values: Mapping[Any, float]) -> np.ndarray:
    return np.array([values.get(key, np.nan) for key in keys.tolist()], float)


def _write_column(table: pd.DataFrame, name: str, rows: np.ndarray, values: np.ndarray) -> None:
    column = table[name].to_numpy(values.dtype, copy=True)
    column[rows] = values
    table[name] = column
