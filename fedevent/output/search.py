"""Rank a state's events for a query in any language."""

from collections import defaultdict
from math import sqrt

import pandas as pd

from fedevent.data.text import normalize_text
from fedevent.data.timestamps import convert_to_datetimes
from fedevent.embedders.base import Embedder
from fedevent.errors import FedEventError
from fedevent.output.places import extract_places
from fedevent.output.views import Span, build_match_expression, get_events
from fedevent.tracking.store import StateStore
from fedevent.tracking.track_index import compute_cosines, embed_groups

SEARCH_LIMIT = 20
MAX_QUERY_LENGTH = 1000
MAX_WORD_MATCHES = 5000  # the latest messages
WORD_WEIGHT = 0.5
COUNTRY_WEIGHT = 0.1
_COLUMNS = [
    "event",
    "score",
    "story",
    "title",
    "keywords",
    "size",
    "start",
    "end",
    "places",
    "country",
]


def search_events(
    store: StateStore, query: str, embedder: Embedder, limit: int, span: Span | None = None
) -> dict[int, float]:
    """Return the scores of the best events, in descending order.

    A score is the cosine between the query and the event's keywords, places and title, which
    separate events better than the mean of their posts does. Exact matches add to it.
    """
    if not 0 < len(query.strip()) <= MAX_QUERY_LENGTH:
        raise FedEventError(
            f"A query must have 1 to {MAX_QUERY_LENGTH} characters, got {len(query.strip())}."
        )
    if limit < 1:
        raise FedEventError(f"limit must be positive, got {limit}.")
    text = normalize_text(query) or query
    vectors = embed_groups(pd.Series([text]), pd.Series([0]), embedder).to_numpy()
    events, cosines = compute_cosines(store.execute("SELECT * FROM event_vectors"), vectors)
    bonuses = pd.Series(_score_exact_matches(store, text), dtype=float)
    scores = pd.Series(cosines[:, 0], events, float) + bonuses.reindex(events, fill_value=0)
    if span and span.start is not None:
        active = store.execute("SELECT event FROM events WHERE end > ?", span.start)
        scores = scores[scores.index.isin([event for (event,) in active])]
    return scores.nlargest(limit).round(3).to_dict()


def _score_exact_matches(store: StateStore, query: str) -> dict[int, float]:
    """Score the events by their messages with all the query's words, their country and name."""
    scores = defaultdict[int, float](float)
    fractions = store.execute(
        f"""SELECT event, 1.0 * count(*) / size FROM (
            SELECT rowid FROM message_words(?) ORDER BY rowid DESC LIMIT {MAX_WORD_MATCHES}
        ) AS matches CROSS JOIN messages ON position = matches.rowid JOIN events USING (event)
        GROUP BY event""",
        build_match_expression(query),
    )
    for event, fraction in fractions:
        scores[event] += WORD_WEIGHT * sqrt(fraction)
    (places,) = extract_places([[(query.title() if query.islower() else query, "en")]])
    for event, has_country, name in store.execute(
        """SELECT event, country IN (SELECT value FROM json_each(?)) AS has_country, name
        FROM events WHERE has_country OR name != ''""",
        [place.country for place in places],
    ):
        scores[event] += COUNTRY_WEIGHT * has_country + (query.casefold() in name.casefold())
    return scores


def tabulate_matches(store: StateStore, scores: dict[int, float]) -> pd.DataFrame:
    """Return a row for each result of `search_events`."""
    events = get_events(store, scores)
    rows = [events[event] | {"score": score} for event, score in scores.items()]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(
        start=convert_to_datetimes(table["start"]), end=convert_to_datetimes(table["end"])
    )
