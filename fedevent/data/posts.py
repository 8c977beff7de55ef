"""Posts: the distinct texts among some messages, with the tokens that can link them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import murmurhash3_32

from fedevent.data import text

UNLABELED = -1
DELETED_USER = "[deleted]"  # Reddit's author for every deleted account
HASH_BUCKET_COUNT = 2**24
TOKEN_CACHE_SIZE = 20_000  # texts: tracking and the next batch tokenize the latest ones again


@dataclass(frozen=True)
class Posts:
    """N distinct texts. Each sparse matrix has an indicator for each hashed token of a text."""

    texts: np.ndarray  # (N,) normalized texts
    terms: sparse.csr_array  # words and word pairs
    char_ngrams: sparse.csr_array  # character 4-grams
    users: sparse.csr_array  # authors and mentions
    tags: sparse.csr_array  # hashtags, entities, names and numbers
    times: np.ndarray  # (N,) Unix seconds, or NaN
    events: np.ndarray  # (N,) label codes, or UNLABELED
    languages: np.ndarray  # (N,) ISO codes, or "" if not identified

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        users: Iterable[Iterable[str]],
        tags: Iterable[Iterable[str]],
        times: np.ndarray,
        events: np.ndarray,
    ) -> Self:
        """Tokenize texts that are already normalized."""
        normalized_texts = np.array(list(texts), dtype=object)
        hashes = list(map(_hash_ngrams, normalized_texts))
        return cls(
            normalized_texts,
            _build_token_matrix([terms for terms, _ in hashes]),
            _build_token_matrix([char_ngrams for _, char_ngrams in hashes]),
            hash_tokens(users),
            hash_tokens(tags),
            times,
            events,
            np.full(len(normalized_texts), "", object),
        )

    @classmethod
    def concatenate_posts(cls, parts: Sequence[Self]) -> Self:
        def concatenate_fields(*fields: Any) -> Any:
            return sparse.vstack(fields) if sparse.issparse(fields[0]) else np.concatenate(fields)

        fields = (vars(part).values() for part in parts)
        return cls(*map(concatenate_fields, *fields, strict=True))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: field[rows] for name, field in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        return self.concatenate_posts([self, other])


def get_non_singleton_labels(events: np.ndarray) -> np.ndarray:
    """Return the labels that two posts or more share."""
    labels, sizes = np.unique(events, return_counts=True)
    return labels[(labels != UNLABELED) & (sizes > 1)]


def add_normalized_text(messages: pd.DataFrame) -> pd.DataFrame:
    """Add `normalized_text` if it is absent, and drop the messages for which it is empty."""
    normalized_texts = (
        messages["normalized_text"]
        if "normalized_text" in messages
        else messages["text"].map(text.normalize_text)
    )
    return messages.assign(normalized_text=normalized_texts)[normalized_texts != ""]


def merge_duplicates(messages: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one row for each distinct `normalized_text`, and each message's row.

    Rows are sorted by text, so that nothing downstream depends on the order of the messages. A
    post has its duplicates' users, hashtags and entities and their earliest time, and a label's
    code if they agree on one.
    """
    post_indices, texts = pd.factorize(messages["normalized_text"], sort=True)
    users, hashtags, entities = ([set[str]() for _ in texts] for _ in range(3))
    columns = (messages[name].tolist() for name in ("text", "mentions", "hashtags", "entities"))
    authors = messages["user"].to_numpy(object, na_value=DELETED_USER)
    for row, author, content, mentions, given_hashtags, given_entities in zip(
        post_indices.tolist(), authors, *columns, strict=True
    ):
        names = [*mentions, *text.extract_mentions(content)]
        users[row].update(map(text.normalize_token, names + [author] * (author != DELETED_USER)))
        hashtags[row].update(
            map(text.normalize_token, [*given_hashtags, *text.extract_hashtags(content)])
        )
        entities[row].update(map(text.normalize_token, given_entities))
    times, events = np.full(len(texts), np.nan), np.full(len(texts), UNLABELED)
    np.fmin.at(times, post_indices, messages["time"].to_numpy(float))
    codes = pd.factorize(messages["event"], sort=True)[0]
    np.maximum.at(events, post_indices, codes)
    events[post_indices[(codes != UNLABELED) & (codes != events[post_indices])]] = UNLABELED
    table = {
        "text": texts,
        "users": users,
        "hashtags": hashtags,
        "entities": entities,
        "time": times,
        "event": events,
    }
    return pd.DataFrame(table), post_indices


def build_unique_posts(messages: pd.DataFrame) -> tuple[Posts, np.ndarray]:
    """Merge and tokenize messages with `normalized_text`, and return each one's post index."""
    table, post_indices = merge_duplicates(messages)
    texts = table["text"].tolist()
    tags = (
        {*hashtags, *entities, *map(text.normalize_token, text.extract_entity_candidates(content))}
        for content, hashtags, entities in zip(
            texts, table["hashtags"], table["entities"], strict=True
        )
    )
    times, events = table["time"].to_numpy(), table["event"].to_numpy()
    return Posts.from_texts(texts, table["users"], tags, times, events), post_indices


def hash_tokens(tokens: Iterable[Iterable[str]]) -> sparse.csr_array:
    """Return a row for each post, with a 1 at the hash of each of its tokens."""
    return _build_token_matrix(list(map(_compute_hashes, tokens)))


@lru_cache(TOKEN_CACHE_SIZE)
def _hash_ngrams(normalized_text: str) -> tuple[np.ndarray, np.ndarray]:
    return (
        _compute_hashes(text.extract_word_ngrams(normalized_text)),
        _compute_hashes(text.extract_char_ngrams(normalized_text)),
    )


def _compute_hashes(tokens: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(murmurhash3_32, tokens), np.int32)


def _build_token_matrix(rows: Sequence[np.ndarray]) -> sparse.csr_array:
    """The columns are those of scikit-learn's `FeatureHasher`, which cannot reuse a row."""
    columns = abs(np.concatenate([np.empty(0, np.int32), *rows])) % HASH_BUCKET_COUNT
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    values = np.ones(len(columns), np.float32)
    matrix = sparse.csr_array((values, columns, starts), (len(rows), HASH_BUCKET_COUNT))
    matrix.sum_duplicates()
    matrix.data.fill(1)
    return matrix
