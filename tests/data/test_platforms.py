"""Each platform's export of the same post, or of a repost of it, is read with no options."""

import json

import pandas as pd
import pytest

from fedevent.data.messages import parse_messages

TEXT, TRUNCATED = "Fire at the mill", "RT @bob: Fire at…"
ISO_TIME, X_TIME, UNIX_TIME = "2024-03-14T14:02:00Z", "Thu Mar 14 14:02:00 +0000 2024", 1710424920
X_V2 = {"id": "7", "created_at": ISO_TIME, "author_id": "9", "text": TRUNCATED}
BLUESKY = {"uri": "7", "author": {"handle": "ann"}, "record": {"text": TEXT, "createdAt": ISO_TIME}}
TELEGRAM = {
    "id": 7,
    "date": "2024-03-14T15:02:00",
    "date_unixtime": str(UNIX_TIME),
    "from": "ann",
    "text": [{"type": "bold", "text": "Fire"}, " at the mill"],
}
TELEGRAM_SERVICE = {"id": 6, "date_unixtime": "1", "action": "pin_message", "text": ""}
REDDIT = {"id": "7", "author": "ann", "created_utc": float(UNIX_TIME), "subreddit": "news"}

JSON_EXPORTS = {
    "x_v1": {
        "id": 0,
        "id_str": "7",
        "created_at": X_TIME,
        "text": TRUNCATED,
        "user": {"id": 9, "screen_name": "ann"},
        "entities": {"hashtags": []},
        "retweeted_status": {"text": "Fire at…", "extended_tweet": {"full_text": TEXT}},
    },
    "x_v2_flattened": X_V2
    | {
        "author": {"username": "ann"},
        "referenced_tweets": [{"type": "quoted", "text": "b"}, {"type": "retweeted", "text": TEXT}],
    },
    "twarc_page": {
        "data": [X_V2 | {"referenced_tweets": [{"type": "retweeted", "id": "5"}]}],
        "includes": {
            "users": [{"id": "9", "username": "ann"}],
            "tweets": [{"id": "5", "text": TEXT}],
        },
    },
    "zeeschuimer": {
        "source_platform": "twitter.com",
        "data": {
            "rest_id": "7",
            "core": {"user_results": {"result": {"core": {"screen_name": "ann"}}}},
            "legacy": {
                "created_at": X_TIME,
                "full_text": TRUNCATED,
                "retweeted_status_result": {"result": {"tweet": {"legacy": {"full_text": TEXT}}}},
            },
        },
    },
    "telegram_chat": {"id": 1, "messages": [TELEGRAM_SERVICE, TELEGRAM]},
    "telegram_account": {"chats": {"list": [{"id": 1, "messages": [TELEGRAM]}]}},
    "mastodon": {
        "id": "7",
        "created_at": ISO_TIME,
        "content": "",
        "account": {"acct": "ann"},
        "mentions": [{"acct": "bob"}],
        "reblog": {"content": TEXT},
    },
    "mastodon_outbox": {
        "orderedItems": [
            {"id": "7", "actor": "ann", "published": ISO_TIME, "object": {"content": TEXT}}
        ]
    },
    "bluesky": BLUESKY,
    "bluesky_feed": {"feed": [{"post": BLUESKY}]},
    "bluesky_jetstream": [
        {"did": "bob", "commit": {"record": {"subject": {"uri": "7"}}}},
        {"did": "ann", "commit": {"cid": "7", "record": BLUESKY["record"]}},
    ],
    "reddit_comment": REDDIT | {"body": TEXT},
    "reddit_listing": {
        "data": {"children": [{"data": REDDIT | {"title": "Fire", "selftext": "at the mill"}}]}
    },
}
CSV_EXPORTS = {
    "twarc": X_V2 | {"text": TEXT, "author.username": "ann", "entities.hashtags": '["#a"]'},
    "zeeschuimer": {
        "id": 7,
        "thread_id": 7,
        "unix_timestamp": UNIX_TIME,
        "body": TEXT,
        "author": "ann",
    },
    "weibo_crawler": {
        "id": "7\t",
        "正文": "转发微博",
        "日期": "2024-03-14",
        "完整日期": "2024-03-14 14:02:00",
        "用户昵称": "ann",
        "源微博正文": TEXT,
    },
    "weibo_spider": {
        "微博id": 7,
        "微博正文": TEXT,
        "发布时间": "2024-03-14 14:02",
        "用户昵称": "ann",
    },
    "reddit": REDDIT | {"title": TEXT, "selftext": ""},
}


def read_summary(path):
    messages = parse_messages(path).astype({"id": str})
    return messages[["id", "text", "time", "user"]].to_numpy().tolist()


@pytest.mark.parametrize("name", JSON_EXPORTS)
def test_json_export(tmp_path, name):
    (tmp_path / "a.json").write_text(json.dumps(JSON_EXPORTS[name], indent=1))
    assert read_summary(tmp_path / "a.json") == [["7", TEXT, UNIX_TIME, "ann"]]


@pytest.mark.parametrize("name", CSV_EXPORTS)
def test_csv_export(tmp_path, name):
    pd.DataFrame([CSV_EXPORTS[name]]).to_csv(tmp_path / "a.csv", index=False, encoding="utf-8-sig")
    assert read_summary(tmp_path / "a.csv") == [["7", TEXT, UNIX_TIME, "ann"]]


def test_x_entities_are_split_into_fields():
    entities = {
        "hashtags": [{"start": 0, "tag": "fire"}],
        "mentions": [{"username": "bob", "id": "3"}],
        "annotations": [{"normalized_text": "Leeds", "type": "Place"}],
    }
    message = parse_messages([X_V2 | {"entities": entities}]).iloc[0]
    expected = [("fire",), ("bob",), ("Leeds",)]
    assert message[["hashtags", "mentions", "entities"]].tolist() == expected


def test_repost_takes_text_of_referenced_row():
    columns = {"id": [1, 2, 3], "微博正文": ["转发微博", TEXT, "b"], "retweet_id": [2, None, 9]}
    assert parse_messages(columns)["text"].tolist() == [TEXT, TEXT, "b"]


def test_stream_notices_are_skipped_and_reported(tmp_path, caplog):
    records = [{"limit": {"track": 4}}, X_V2, {"delete": {"status": {"id": 7}}}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert parse_messages(tmp_path / "a.jsonl")["id"].tolist() == ["7"]
    assert "not posts: line 1, line 3." in caplog.text
