import unicodedata

import pytest

from fedevent.data.text import (
    extract_entity_candidates,
    extract_hashtags,
    extract_mentions,
    extract_word_ngrams,
    normalize_text,
)

MASTODON_HTML = (
    '<p><span class="h-card"><a href="https://a.example/@x#y">@<span>ann</span></a></span> Fire'
    '<br />at the</p><p><a href="https://a.example/tags/mill">#<span>mill</span></a> '
    '<a href="https://b.example"><span>https://</span><span>b.example/l</span><span>ong</span></a>'
)


@pytest.mark.parametrize(
    "text",
    [
        MASTODON_HTML,
        "//@小明://@城市-观察员：Fire at the mill",
        "回复@小明:Fire at the mill @人民日报",
        "@ann.bsky.social @bob@social.example @José u/cy_1 Fire at the mill",
        "Fire at the mill www.news.example/a?b=1 bit.ly/3xY news.co.uk",
        "Fire at the millpic.twitter.com/abc",
        r"Fire at https://t.co/x\nthe\r\n\nmill",
        "RT @u1a2b: Fire at the mill http https",
        "Fire at [the mill](https://a.example/b) [removed]",
        "Fire at the mill O网页链接 展开全文c",
    ],
)
def test_markup_is_removed(text):
    assert normalize_text(text) == "Fire at the mill"


@pytest.mark.parametrize(
    "text",
    [
        *("[deleted]", "[ Removed by Reddit ]", "<Media omitted>", "This Tweet is unavailable."),
        *("转发微博", "轉發微博。", "转发微博//@小明:转发微博", "分享图片 http://t.cn/a", "Repost"),
        *("抱歉，此微博已被作者删除。查看帮助：", "<p></p>", ". @u1a2b http…"),
    ],
)
def test_placeholder_normalizes_to_empty_string(text):
    assert normalize_text(text) == ""


@pytest.mark.parametrize(
    "text",
    [
        "if a<b and c>d then <3",
        "Magnitude 6.1 at 3 p.m. in the U.S./Mexico area, and/or TP.HCM",
        "Amazon.com drops Node.js and HTTP: write to ann@a.com",
        "The minister deleted her post.Then she resigned",
        r"Saved in C:\new",
        "请大家转发微博帮忙[微笑]",
        "???",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert normalize_text(text) == text


def test_ascii_mention_ends_before_chinese_text():
    assert normalize_text("@u1a2b地震了http") == "地震了"


def test_tokens_exclude_html_attributes_repost_chains_and_dotted_handles():
    assert extract_hashtags(MASTODON_HTML) == ["mill"]
    assert extract_mentions(f"{MASTODON_HTML} //@小明: @b.bsky.social") == ["ann"]


def test_normalization_splits_hashtags_and_composes_unicode():
    assert normalize_text("RT @bbc: Q&amp;A #TramStrike http://t.co/x") == "Q&A Tram Strike"
    assert normalize_text(unicodedata.normalize("NFD", "lũ lụt")) == "lũ lụt"


def test_terms_are_unigrams_and_bigrams_of_words_or_cjk_characters():
    assert extract_word_ngrams("Big 地震") == ["big", "地", "震", "big 地", "地 震"]


def test_entity_candidates_are_numbers_and_capitalized_phrases():
    text = "Floods hit Quảng Nam on 3/11, 2 days ago"
    assert extract_entity_candidates(text) == ["Quảng Nam", "3/11"]
