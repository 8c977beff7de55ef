"""Sample training blocks from one client's labeled posts."""

from collections.abc import Sequence

import numpy as np

from fedevent.training.dataset import PostDataset
from fedevent.training.sampling import (
    MAX_EVENT_COUNT,
    sample_contiguous_indices,
    sample_event_subset,
    sample_log_uniform,
    subsample_indices,
)
from fedevent.training.stream_sampler import (
    SampledBlock,
    StreamSampler,
    StreamSource,
    blend_with_chatter,
)


class ClientSampler(StreamSampler):
    """Blocks like the client's own and, with `use_augmentation`, also like other clients'.

    A history may have no times, so a block of its consecutive posts would have no chatter among
    its events. Blocks with chatter are therefore composed.
    """

    def __init__(
        self, sources: Sequence[StreamSource], rng: np.random.Generator, *, use_augmentation: bool
    ) -> None:
        super().__init__(sources, rng)
        self.use_augmentation = use_augmentation

    def sample_block(self, max_size: int) -> SampledBlock:
        rng, source = self.rng, self._sample_source()
        if self.use_augmentation and rng.random() < 0.3:
            return super().sample_block(max_size)
        block, size = source.labeled_dataset, int(sample_log_uniform(150, max_size, rng))
        if source.chatter and rng.random() < 0.8:
            block = _compose_noisy_block(block, source.chatter, size, rng)
        elif np.isnan(block.posts.times).all():
            block = _compose_block(block, sample_log_uniform(10, MAX_EVENT_COUNT, rng), size, rng)
        else:
            rows = sample_event_subset(block.posts, rng)
            block = block[rows[sample_contiguous_indices(block.posts[rows], rng, max_size)]]
        if self.use_augmentation:
            return SampledBlock.from_dataset(self._augment_fields(block), source, rng)
        project = source.nuisance.project_embeddings
        relevance = source.relevance_heads[1].score_embeddings(block.vectors)
        return SampledBlock(
            block.posts, project(block.vectors), project(source.reference_vector), relevance
        )


def _compose_block(
    labeled: PostDataset, event_count: float, size: float, rng: np.random.Generator
) -> PostDataset:
    """Return `size` posts of `event_count` events, which are drawn in proportion to their sizes."""
    events, sizes = np.unique(labeled.posts.events, return_counts=True)
    count = min(len(events), int(event_count))
    events = rng.choice(events, count, replace=False, p=sizes / sizes.sum())
    rows = np.flatnonzero(np.isin(labeled.posts.events, events))
    return labeled[subsample_indices(rows, int(size), rng)]


def _compose_noisy_block(
    labeled: PostDataset, chatter: PostDataset, size: int, rng: np.random.Generator
) -> PostDataset:
    """Return up to `size` posts, of up to 30 events and 20-90% chatter."""
    fraction = rng.uniform(0.2, 0.9)
    block = _compose_block(labeled, sample_log_uniform(1, 30, rng), size * (1 - fraction), rng)
    added = chatter.sample_posts(int(np.ceil(len(block) * fraction / (1 - fraction))), rng)
    block = block.append_posts(added, rng)
    return blend_with_chatter(block, chatter, rng) if rng.random() < 0.3 else block
