"""Sample labeled blocks that vary as real streams do, from files that may be pooled.

A network learns only the streams that it is shown. So blocks range from a few posts to thousands,
from one event to hundreds, from no chatter to 95%, and over languages and embedders.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from fedevent.clustering.clusterers import renumber_clusters
from fedevent.data.posts import UNLABELED, Posts, hash_tokens
from fedevent.embedders.nuisance_projection import NuisanceProjection
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.training.dataset import PostDataset
from fedevent.training.sampling import (
    apply_field_dropout,
    mix_tokens,
    sample_contiguous_indices,
    sample_log_uniform,
    subsample_indices,
)

NOISY_SOURCE_WEIGHT = 2.5
BLOCK_KINDS = {"period": 0.33, "subset": 0.15, "single": 0.14, "many": 0.08, "small": 0.3}


@dataclass(frozen=True)
class StreamSource:
    """One file, as one embedder sees it. In `dataset`, `UNLABELED` means chatter."""

    dataset: PostDataset
    periods: np.ndarray  # (N,) each post's block or day
    chatter: PostDataset | None  # the file's own, or else another's in its language
    reference_vector: np.ndarray
    # One head is fitted without this file, as it is for an unfamiliar stream, and one with its
    # chatter and half of its events, as it is at a site that has labels.
    relevance_heads: tuple[RelevanceHead, RelevanceHead]
    nuisance: NuisanceProjection  # fitted without this file

    @cached_property
    def labeled_dataset(self) -> PostDataset:
        return self.dataset.select_labeled() if self.is_noisy else self.dataset

    @property
    def is_noisy(self) -> bool:
        """Whether the file has chatter of its own."""
        return bool((self.dataset.posts.events == UNLABELED).any())


@dataclass(frozen=True)
class SampledBlock:
    """Posts whose `events` are the targets, with the inputs that detection would have."""

    posts: Posts
    vectors: np.ndarray
    reference_vector: np.ndarray
    relevance: np.ndarray

    @classmethod
    def from_dataset(
        cls, dataset: PostDataset, source: StreamSource, rng: np.random.Generator
    ) -> Self:
        """In some blocks, imitate an embedder that is noisier, anisotropic or has no head."""
        vectors, reference_vector = dataset.vectors, source.reference_vector
        head = source.relevance_heads[rng.random() < 0.35]
        relevance = head.score_embeddings(vectors) * (rng.random() < 0.8)
        if relevance.any():
            relevance = _underrate_events(relevance, dataset.posts.events, rng)
        if rng.random() < 0.75:
            vectors, reference_vector = map(
                source.nuisance.project_embeddings, (vectors, reference_vector)
            )
        # To an encoder that does not know their words, all posts are equally and highly similar.
        is_unknown = rng.random() < 0.12
        if is_unknown or rng.random() < 0.15:
            noise = normalize(rng.standard_normal(vectors.shape, np.float32))
            spread = np.linalg.norm(vectors - reference_vector, axis=1).mean()
            scale = sample_log_uniform(1 if is_unknown else 0.2, 3, rng)
            vectors = vectors + np.float32(spread * scale) * noise
        if is_unknown or rng.random() < 0.25:  # the reference may be unlike every post of a stream
            direction = normalize(rng.standard_normal((1, vectors.shape[1]), np.float32))[0]
            spread = np.linalg.norm(vectors - vectors.mean(axis=0), axis=1).mean()
            scale = sample_log_uniform(1 if is_unknown else 0.3, 6, rng)
            reference_vector = reference_vector + np.float32(spread * scale) * direction
        return cls(dataset.posts, vectors, reference_vector, relevance)


class StreamSampler:
    """Draws more often, but less than in proportion, from sources with more events and posts.

    Sources with chatter have few events, yet are the most like real streams, so they count more.
    """

    def __init__(self, sources: Sequence[StreamSource], rng: np.random.Generator) -> None:
        self.sources, self.rng = sources, rng
        weights = np.array(
            [np.log1p(s.dataset.count_events()) * len(s.dataset) ** 0.25 for s in sources]
        )
        weights *= [NOISY_SOURCE_WEIGHT if source.is_noisy else 1 for source in sources]
        self._probabilities = weights / weights.sum()

    def sample_block(self, max_size: int) -> SampledBlock:
        """Return a block of up to `max_size` posts."""
        rng, source = self.rng, self._sample_source()
        kind = rng.choice(list(BLOCK_KINDS), p=list(BLOCK_KINDS.values()))
        # Alone, the loose comments on one event would teach that any comments are one event.
        if kind == "period" or (kind == "single" and source.is_noisy):
            rows = self._sample_period(source, max_size)
            block = source.dataset[rows].sample_posts(
                int(sample_log_uniform(300, 2 * max_size, rng)), rng
            )
        elif kind == "subset":
            block = self._add_chatter(self._sample_subset(source, max_size), source, 0.95)
        elif kind == "single":
            block = source.labeled_dataset
            (rows,) = np.nonzero(block.posts.events == rng.choice(block.posts.events))
            block = block[rows].sample_posts(int(sample_log_uniform(15, 250, rng)), rng)
        elif kind == "many":
            block = self._sample_events(
                source, sample_log_uniform(25, 200, rng), sample_log_uniform(2, 8, rng)
            )
        else:
            block = self._sample_events(
                source, sample_log_uniform(1, 12, rng), sample_log_uniform(2, 12, rng)
            )
            block = self._add_chatter(block, source, 0.8)
        if source.chatter and rng.random() < 0.2:
            block = blend_with_chatter(block, source.chatter, rng)
        elif not source.is_noisy and rng.random() < 0.2:
            block = _split_into_look_alikes(block, rng)
        block = self._augment_fields(block.sample_posts(max_size, rng))
        return SampledBlock.from_dataset(block, source, rng)

    def sample_profiles(self, profile_size: int) -> tuple[SampledBlock, np.ndarray, np.ndarray]:
        """Return posts of consecutive periods, their clusters, and the mask of the last period's.

        The clusters imitate detection: an event may be split by meaning, and some posts are alone.
        """
        rng, source = self.rng, self._sample_source()
        if rng.random() < 0.3:
            return self._sample_sparse_profiles(source)
        dataset, periods = source.dataset, source.periods
        if np.ptp(periods) and rng.random() < 0.8:
            last = rng.choice(periods[periods > periods.min()])
            earlier = np.unique(periods[periods < last])[-rng.integers(1, 5) :]
            (rows,) = np.nonzero(np.isin(periods, [*earlier, last]))
            is_new = periods[rows] == last
        else:  # windows of one period
            rows = self._sample_period(source, 2000)
            is_new = (
                rng.random(len(rows)) < rng.beta(0.5, 0.5, len(dataset))[dataset.posts.events[rows]]
            )
        events = dataset.posts.events[rows]
        kept_fraction = 1 if rng.random() < 0.6 else sample_log_uniform(0.02, 1, rng)
        max_size = profile_size if rng.random() < 0.75 else int(sample_log_uniform(1, 8, rng))
        groups: list[np.ndarray] = []
        for event in np.unique(events):
            for side in (False, True) if event == events[0] or rng.random() < kept_fraction else ():
                (members,) = np.nonzero((events == event) & (is_new == side))
                singleton_count = rng.poisson(0.3)
                if event == UNLABELED:
                    singleton_count = int(min(300, sample_log_uniform(10, 3000, rng)))
                singletons, members = np.split(rng.permutation(members), [singleton_count])
                groups += list(singletons[:, None])
                if event != UNLABELED and len(members):
                    parts = _split_by_meaning(members, dataset.vectors[rows[members]], rng)
                    groups += [part[:max_size] for part in parts]
        selected = np.concatenate(groups)
        clusters = np.arange(len(groups)).repeat(list(map(len, groups)))
        block = self._augment_fields(dataset[rows[selected]], clusters)
        return SampledBlock.from_dataset(block, source, rng), clusters, is_new[selected]

    def _sample_sparse_profiles(
        self, source: StreamSource
    ) -> tuple[SampledBlock, np.ndarray, np.ndarray]:
        """Imitate a stream of a few posts a day, whose clusters are mostly single posts."""
        rng = self.rng
        counts = sample_log_uniform(1, 4, rng) ** 1.5, sample_log_uniform(2, 10, rng)
        block = self._add_chatter(self._sample_events(source, *counts), source, 0.8)
        block = block.sample_posts(40, rng)
        events, clusters = block.posts.events, np.arange(len(block))
        is_new = rng.random(len(block)) < rng.uniform(0.1, 0.5)
        is_new[rng.integers(len(block))] = True
        is_tracked = ~is_new & (events != UNLABELED) & (rng.random(len(block)) < rng.uniform(-1, 1))
        clusters = renumber_clusters(np.where(is_tracked, len(block) + events, clusters), 1)
        block = self._augment_fields(block, clusters)
        return SampledBlock.from_dataset(block, source, rng), clusters, is_new

    def _sample_source(self) -> StreamSource:
        return self.sources[self.rng.choice(len(self.sources), p=self._probabilities)]

    def _sample_period(self, source: StreamSource, max_size: int) -> np.ndarray:
        """Return one period's rows or, if periods are few or small, consecutive rows."""
        (rows,) = np.nonzero(source.periods == self.rng.choice(source.periods))
        if len(rows) >= 150 and np.ptp(source.periods):
            return rows
        return sample_contiguous_indices(source.dataset.posts, self.rng, max(150, max_size))

    def _sample_subset(self, source: StreamSource, max_size: int) -> PostDataset:
        """Return some or all of the posts of one, several or all events of a period."""
        rng = self.rng
        block = source.dataset[self._sample_period(source, max_size)].select_labeled()
        block = block if len(block) else source.labeled_dataset
        events, draw = rng.permutation(np.unique(block.posts.events)), rng.random()
        if draw < 0.3:
            events = rng.choice(block.posts.events, 1)
        elif draw < 0.65:
            events = events[: int(sample_log_uniform(1.5, len(events) + 1, rng))]
        block = block[np.flatnonzero(np.isin(block.posts.events, events))]
        return block.sample_posts(int(sample_log_uniform(20, 2 * max_size, rng)), rng)

    def _sample_events(
        self, source: StreamSource, event_count: float, mean_size: float
    ) -> PostDataset:
        """Return a few posts of each of some events from any period."""
        rng, labels = self.rng, source.dataset.posts.events
        events = rng.permutation(np.unique(labels[labels != UNLABELED]))[: int(event_count)]
        sizes = np.ceil(mean_size * rng.lognormal(0, rng.uniform(0, 0.8), len(events)))
        rows = [
            subsample_indices(np.flatnonzero(labels == event), int(size), rng)
            for event, size in zip(events, sizes, strict=True)
        ]
        return source.dataset[np.concatenate(rows)]

    def _add_chatter(
        self, block: PostDataset, source: StreamSource, max_fraction: float
    ) -> PostDataset:
        """Add chatter, or single posts about other events. Some blocks keep nothing else."""
        rng, draw = self.rng, self.rng.random()
        fraction = rng.uniform(0.1, max_fraction)
        count = int(np.ceil(len(block) * fraction / (1 - fraction)))
        if source.chatter and draw < 0.55:
            added = source.chatter.sample_posts(count, rng)
        elif draw > 0.85:
            others = source.labeled_dataset.sample_posts(len(source.dataset), rng)
            events, rows = np.unique(others.posts.events, return_index=True)
            added = others[rows[~np.isin(events, block.posts.events)]].sample_posts(count, rng)
        else:
            return block
        return added if len(added) > 3 and rng.random() < 0.1 else block.append_posts(added, rng)

    def _augment_fields(
        self, block: PostDataset, clusters: np.ndarray | None = None
    ) -> PostDataset:
        rng, posts = self.rng, block.posts
        if rng.random() < 0.3:
            posts = apply_field_dropout(posts, rng)
        if np.isnan(posts.times).all() and rng.random() < 0.25:  # times that say nothing
            posts = replace(posts, times=rng.random(len(posts)) * sample_log_uniform(1e3, 1e6, rng))
        block = replace(block, posts=_add_boilerplate(posts, rng) if rng.random() < 0.15 else posts)
        return _translate_randomly(block, clusters, rng) if rng.random() < 0.18 else block


def _underrate_events(
    relevance: np.ndarray, events: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """In some blocks, lower the relevance of some events, as a head does for unfamiliar kinds.

    Labeled events are mostly news, so talk about a match or a show would be rejected as chatter.
    Small events keep their relevance: nothing else tells them from a few similar remarks.
    """
    if rng.random() > (0.1 if UNLABELED in events else 0.6):
        return relevance
    labels, indices, sizes = np.unique(events, return_inverse=True, return_counts=True)
    is_underrated = (labels != UNLABELED) & (sizes >= 20) & (rng.random(len(labels)) < 0.6)
    offsets = (is_underrated * rng.uniform(0.3, 1.2, len(labels)))[indices]
    if len(events) >= 100 and UNLABELED not in events:  # or single posts, such as quotations
        offsets += rng.uniform(0, 0.5) * rng.exponential(size=len(events))
    return relevance - offsets.astype(np.float32)


def _add_boilerplate(posts: Posts, rng: np.random.Generator) -> Posts:
    """Give every post the same words, such as a signature, and in some blocks one tag or author."""
    word_count = int(sample_log_uniform(1, 8, rng))
    counts = {
        "terms": 2 * word_count - 1,
        "char_ngrams": 5 * word_count,
        "tags": int(rng.integers(2)),
        "users": int(rng.integers(2)),
    }
    added = {
        name: hash_tokens([[f"boilerplate {index}" for index in range(count)]] * len(posts))
        for name, count in counts.items()
    }
    return replace(posts, **{name: getattr(posts, name) + rows for name, rows in added.items()})


def _split_by_meaning(
    rows: np.ndarray, vectors: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Usually return `rows` whole. Otherwise split them by the nearest of some random members."""
    count = min(len(rows), rng.choice([1, 2, 3], p=[0.75, 0.15, 0.1]))
    nearest = (vectors @ vectors[:count].T).argmax(axis=1)
    return [rows[nearest == part] for part in np.unique(nearest)]


def blend_with_chatter(
    block: PostDataset, chatter: PostDataset, rng: np.random.Generator
) -> PostDataset:
    """Interpolate each event's posts with chatter, as passing remarks about it would be.

    Labeled sets are collected by keyword, so a model would classify any other remark as chatter.
    """
    others = chatter[rng.integers(len(chatter), size=len(block))]
    kept = (rng.uniform(0.3, 1) * rng.lognormal(0, 0.4, len(block))).clip(max=1)
    kept[block.posts.events == UNLABELED] = 1
    drift = (rng.uniform(0.4, 0.8) * (1 - kept)).astype(np.float32)[:, None]
    vectors = normalize(block.vectors + drift * (others.vectors - block.vectors))
    return PostDataset(mix_tokens(block.posts, others.posts, kept, rng), vectors)


def _split_into_look_alikes(block: PostDataset, rng: np.random.Generator) -> PostDataset:
    """Turn half of each event's posts into another event of its kind, with other names."""
    posts = block.posts
    is_moved = (posts.events != UNLABELED) & (rng.random(len(block)) < 0.5)
    if not is_moved.any():
        return block
    renamed_fraction = rng.uniform(0.4, 0.7)

    def rename_tokens(tokens: sparse.csr_array, fraction: float) -> sparse.csr_array:
        rows, columns = tokens.nonzero()
        is_renamed = is_moved[rows] & (columns % 1000 < 1000 * fraction)
        columns = (columns + 7919 * is_renamed) % tokens.shape[1]
        return sparse.csr_array((tokens.data, (rows, columns)), tokens.shape).sign()

    _, indices = np.unique(posts.events, return_inverse=True)
    centered = block.vectors - block.vectors.mean(axis=0)
    offsets = normalize(rng.standard_normal((indices.max() + 1, centered.shape[1]), np.float32))
    scale = np.linalg.norm(centered, axis=1).mean() * rng.uniform(0.15, 0.35)
    signs = np.where(is_moved, scale, -scale).astype(np.float32) * (posts.events != UNLABELED)
    posts = replace(
        posts,
        terms=rename_tokens(posts.terms, renamed_fraction),
        char_ngrams=rename_tokens(posts.char_ngrams, renamed_fraction),
        tags=rename_tokens(posts.tags, (1 + renamed_fraction) / 2),
        events=np.where(is_moved, posts.events + posts.events.max() + 1, posts.events),
    )
    return PostDataset(posts, normalize(block.vectors + signs[:, None] * offsets[indices]))


def _translate_randomly(
    block: PostDataset, clusters: np.ndarray | None, rng: np.random.Generator
) -> PostDataset:
    """Deal the posts, or their `clusters`, to made-up languages that share few tokens."""
    count = rng.integers(2, 4)
    languages = rng.choice(count, len(block), p=rng.dirichlet(np.full(count, 4)))
    languages = languages if clusters is None else languages[clusters]
    shared_fraction = rng.random() ** 2 * 0.2

    def rehash_tokens(tokens: sparse.csr_array) -> sparse.csr_array:
        rows, columns = tokens.nonzero()
        is_shared = columns % 1000 < 1000 * shared_fraction
        columns = (columns + 7919 * languages[rows] * ~is_shared) % tokens.shape[1]
        return sparse.csr_array((tokens.data, (rows, columns)), tokens.shape).sign()

    posts = replace(
        block.posts,
        terms=rehash_tokens(block.posts.terms),
        char_ngrams=rehash_tokens(block.posts.char_ngrams),
        tags=rehash_tokens(block.posts.tags),
        languages=languages.astype(str).astype(object),
    )
    # An encoder shifts each language, and renders each event a little differently in each.
    _, groups = np.unique(posts.events * count + languages, return_inverse=True)
    vectors = block.vectors.copy()
    spread = np.linalg.norm(vectors - vectors.mean(axis=0), axis=1).mean()
    for indices, scale in (languages, 0.7), (groups, 0.6 * (posts.events != UNLABELED)[:, None]):
        offsets = normalize(rng.standard_normal((indices.max() + 1, vectors.shape[1])))
        vectors += spread * rng.random() * scale * offsets[indices]
    return PostDataset(posts, normalize(vectors))
