import pytest

from fedevent.output.keywords import extract_keywords, tokenize_words


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("Las calles de Valencia y el río", "es", ["calles", "valencia", "río"]),
        ("La cenere della eruzione dell’Etna", "it", ["cenere", "eruzione", "etna"]),
        ("L'incendie dans la forêt", "fr", ["incendie", "forêt"]),
        ("Der Streik bei der Bahn ist da", "de", ["streik", "bahn"]),
        ("我们因为地震所以撤离", "zh", ["地震", "撤离"]),
    ],
)
@pytest.mark.parametrize("is_language_identified", [True, False])
def test_stop_words_are_removed(text, language, expected, is_language_identified):
    assert tokenize_words(text, language if is_language_identified else "en") == expected


def test_english_keeps_content_words_that_are_stop_words_elsewhere():
    words = tokenize_words("Two men die in the fire, and we don't know of a war", "en")
    assert words == ["men", "die", "fire", "know", "war"]


def test_keywords_exclude_words_of_a_single_post():
    posts = [["fire", "mill"], ["fire", "smoke", "mill"], ["fire"]]
    assert extract_keywords([posts]) == [(["fire", "mill"], 1)]


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("The flood's toll: 3 dead", "en", ["flood", "toll", "dead"]),
        ("北京发布暴雨红色预警", "zh", ["北京", "发布", "暴雨", "红色", "预警"]),
        ("颱風襲擊臺灣", "zh", ["颱風", "襲擊", "臺灣"]),
        ("Lũ lụt ở Quảng Nam", "vi", ["lũ lụt", "quảng nam"]),
    ],
)
def test_text_is_segmented_into_whole_words(text, language, expected):
    assert tokenize_words(text, language) == expected


def test_keywords_are_frequent_within_an_event_and_rare_outside_it():
    fire = [["news", "fire"], ["news", "fire", "mill"], ["news", "smoke", "mill", "fire"]]
    (keywords, example), _ = extract_keywords([fire, [["news", "vote"], ["news", "vote"]]])
    assert (keywords, example) == (["fire", "mill", "news"], 1)
