"""The layouts of platform exports, as field paths. `field_paths` defines the path syntax."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fedevent.data.field_paths import get_nested_value


@dataclass(frozen=True)
class Platform:
    """Where one export layout stores each field.

    Attributes:
        signatures: A record has this layout if it has all the columns of any one signature.
        paths: For each field, alternative paths separated by spaces. The first with a value is
            used, so a repost's original comes first. `a+b` joins two values. Two entries are not
            message fields: `repost_of` is the id of a row whose text replaces this row's, and a
            record with a value at `notice` is not a post.
        has_text_fragments: Whether a text can be a list of strings and `{"text": ...}` objects.
    """

    name: str
    signatures: tuple[str, ...]
    paths: Mapping[str, str]
    has_text_fragments: bool = False


_GRAPHQL_TEXT = "{0}note_tweet.note_tweet_results.result.text {0}legacy.full_text"
_GRAPHQL_REPOST = "legacy.retweeted_status_result.result."
_GRAPHQL_USER = "core.user_results.result."

PLATFORMS = (
    Platform(
        "X GraphQL, as Zeeschuimer saves it",
        ("legacy rest_id", "legacy source_platform"),
        {
            "text": " ".join(
                map(_GRAPHQL_TEXT.format, (_GRAPHQL_REPOST, f"{_GRAPHQL_REPOST}tweet.", ""))
            ),
            "id": "rest_id legacy.id_str",
            "created_at": "legacy.created_at",
            "user": f"{_GRAPHQL_USER}core.screen_name {_GRAPHQL_USER}legacy.screen_name "
            "legacy.user_id_str",
            "hashtags": "legacy.entities.hashtags",
            "mentions": "legacy.entities.user_mentions",
        },
    ),
    Platform(
        "Zeeschuimer and 4CAT CSV",
        ("body thread_id",),
        {"text": "text body", "created_at": "unix_timestamp timestamp", "user": "author"},
    ),
    Platform(
        "X API v1.1",
        ("id_str", "full_text", "retweeted_status", "extended_tweet"),
        {
            "text": "retweeted_status.extended_tweet.full_text retweeted_status.full_text "
            "retweeted_status.text extended_tweet.full_text full_text",
            "id": "id_str",
            "user": "user.screen_name user_screen_name screen_name",
            "hashtags": "extended_tweet.entities.hashtags entities.hashtags",
            "mentions": "extended_tweet.entities.user_mentions entities.user_mentions",
        },
    ),
    Platform(
        "X API v2, and twarc's JSON and CSV",
        ("text author_id", "text edit_history_tweet_ids", "referenced_tweets", "note_tweet"),
        {
            "text": "referenced_tweets.type=retweeted.note_tweet.text "
            "referenced_tweets.type=retweeted.text note_tweet.text",
            "repost_of": "referenced_tweets.retweeted.id",
            "user": "author.username author_id",
            "hashtags": "entities.hashtags",
            "mentions": "entities.mentions",
            "entities": "entities.annotations",
        },
    ),
    Platform(
        "Weibo CSV of weibo-crawler, weibo-search and weiboSpider",
        ("微博正文", "正文", "微博内容"),
        {
            "text": "源微博正文 text 微博正文 正文 微博内容",
            "repost_of": "retweet_id",
            "id": "id 微博id",
            "created_at": "完整日期 发布时间 日期",
            "user": "用户昵称 user_id 用户id",
            "hashtags": "话题",
            "mentions": "艾特用户 @用户",
        },
    ),
    Platform(
        "Weibo JSON of weibo-crawler and weiboSpider",
        ("bid text", "content publish_time"),
        {
            "text": "retweet.text text content",
            "created_at": "publish_time",
            "user": "screen_name user_id",
            "hashtags": "topics",
            "mentions": "at_users",
        },
    ),
    Platform(
        "Telegram Desktop",
        ("date_unixtime", "text_entities", "type date from_id", "type date actor"),
        {"created_at": "date_unixtime date", "user": "from from_id", "notice": "action"},
        has_text_fragments=True,
    ),
    Platform(
        "Mastodon API",
        ("content account", "content reblog", "content spoiler_text"),
        {
            "text": "reblog.content content",
            "user": "account.acct account.username",
            "hashtags": "reblog.tags tags",
            "mentions": "reblog.mentions",
        },
    ),
    Platform(
        "Mastodon outbox.json",
        ("actor object",),
        {"text": "object.content", "created_at": "published", "user": "actor"},
    ),
    Platform(
        "Bluesky API",
        ("uri record", "uri value"),
        {
            "text": "record.text value.text",
            "id": "id uri",
            "created_at": "record.createdAt record.created_at value.createdAt indexedAt",
            "user": "author.handle author.did",
            "hashtags": "record.facets.features.tag",
        },
    ),
    Platform(
        "Bluesky Jetstream",
        ("did commit",),
        {
            "text": "commit.record.text",
            "id": "commit.cid",
            "created_at": "commit.record.createdAt time_us",
            "user": "did",
            "notice": "commit.record.subject commit.operation=delete",
        },
    ),
    Platform(
        "Reddit submissions and comments",
        ("selftext", "title subreddit", "body subreddit", "body created_utc", "body link_id"),
        {
            "text": "text crosspost_parent_list.0.title+crosspost_parent_list.0.selftext "
            "title+selftext+body",
            "created_at": "created_utc created",
            "user": "author",
        },
    ),
)

# Alternative names in any layout, with the lowest precedence.
COLUMN_ALIASES = {
    "id": "tweet_id tweetId",
    "created_at": "createdAt created_utc created_time published_at publishedAt posted_at "
    "timestamp datetime created published date",
}

# Keys under which an API response or an export wraps one record or a list of records.
ENVELOPE_KEYS = (
    *("data", "statuses", "tweets", "tweet"),  # X, Zeeschuimer
    *("chats", "list", "messages"),  # Telegram
    *("feed", "posts", "post", "records"),  # Bluesky
    *("children", "orderedItems", "weibo"),  # Reddit, Mastodon, Weibo
    *("items", "results"),
)

# X API v2 stores referenced objects once for each page: (id's key, table's path, target key).
ENVELOPE_JOINS = (
    ("author_id", "includes.users", "author"),
    ("referenced_tweets", "includes.tweets", "referenced_tweets"),
)


def detect_platform(columns: Collection[str]) -> Platform | None:
    """Return the first platform with a signature among these normalized column names."""
    available = {*columns, *(column.partition(".")[0] for column in columns)}
    for platform in PLATFORMS:
        if any(available.issuperset(signature.split()) for signature in platform.signatures):
            return platform
    return None


def unwrap_envelope(envelope: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the records that `envelope` wraps, or None if it is not an envelope."""
    for key in ENVELOPE_KEYS:
        content = envelope.get(key)
        if isinstance(content, dict):  # outer fields, such as a label, describe this one record
            records = [{name: value for name, value in envelope.items() if name != key} | content]
        elif isinstance(content, list) and all(isinstance(item, dict) for item in content):
            records = content
        else:
            continue
        for id_key, table_path, target_key in ENVELOPE_JOINS:
            if isinstance(table := get_nested_value(envelope, table_path.split(".")), list):
                by_id = {str(row.get("id")): row for row in table if isinstance(row, dict)}
                records = [
                    {**record, target_key: _resolve_reference(record.get(id_key), by_id)}
                    for record in records
                ]
        return records
    return None


def _resolve_reference(reference: Any, by_id: dict[str, dict[str, Any]]) -> Any:
    """Expand an id, or a list of objects with ids, to the objects in `by_id`."""
    if isinstance(reference, list):
        items = (item for item in reference if isinstance(item, dict))
        return [by_id.get(str(item.get("id")), {}) | item for item in items]
    return by_id.get(str(reference))
