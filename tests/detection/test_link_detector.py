from dataclasses import replace

import pandas as pd
from conftest import generate_messages
from scripted_models import build_lexical_detector
from sklearn.metrics import adjusted_rand_score
from stream_builder import build_stream, get_topic_events

from fedevent import EventDetector
from fedevent.detection import link_detector


def test_events_are_joined_across_windows(tiny_bert, tmp_path, monkeypatch):
    build_lexical_detector(tiny_bert, window_size=24).save_model(tmp_path)
    graph_sizes, build_graph = [], link_detector.build_graph

    def record_graph_size(posts, *arguments):
        graph_sizes.append(len(posts))
        return build_graph(posts, *arguments)

    monkeypatch.setattr(link_detector, "build_graph", record_graph_size)
    stream = build_stream({14: {0: 24, 1: 24, 2: 16, 3: 6}})
    assert adjusted_rand_score(stream["event"], EventDetector(tmp_path).fit_predict(stream)) == 1
    assert graph_sizes == [24, 23, 23]


def test_untimed_batches_keep_their_blocks_and_equal_the_whole_input(lexical_model):
    texts = build_stream({14: dict.fromkeys(range(4), 6)})["text"].tolist()
    detector = EventDetector(lexical_model)
    for start in range(0, 24, 4):  # a batch has one post of each topic
        detector.partial_fit(texts[start : start + 4])
    messages = detector.timeline_.messages
    assert messages["block"].tolist() == [row // 4 for row in range(24)]
    expected = EventDetector(lexical_model).fit(texts)
    assert expected.events()["size"].tolist() == [6] * 4
    assert adjusted_rand_score(expected.labels_, messages["event"].fillna(-1)) == 1
    assert messages["confidence"].tolist() == expected.predictions_["confidence"].tolist()


def test_duplicates_share_an_event_but_form_none(lexical_model):
    stream = build_stream({14: {0: 6, 1: 6, 2: 1}})
    reposts = stream[:3].assign(text="RT @a: " + stream["text"], id="repost-" + stream["id"])
    detector = EventDetector(lexical_model).fit(pd.concat([stream, reposts]))
    assert detector.events()["size"].tolist() == [7, 7]
    assert get_topic_events(detector)[2] == {-1}


def test_results_are_equal_with_a_cold_and_a_warm_cache(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDEVENT_CACHE", str(tmp_path / "cache"))
    messages = pd.DataFrame(generate_messages([3, 3], size=12))

    def detect_events(**settings):
        detector = link_detector.LinkDetector.load_model().replace_embedder(tiny_bert)
        config = replace(detector.config, min_lexical_support=0, **settings)
        replace(detector, config=config).save_model(tmp_path / "model")
        return EventDetector(tmp_path / "model").fit(messages).timeline_.messages

    expected = detect_events(min_encoded_posts=12)
    assert expected["event"].notna().any()
    assert not expected["is_encoded"].all()
    assert detect_events(min_encoded_posts=99)["is_encoded"].all()  # caches every vector
    pd.testing.assert_frame_equal(detect_events(min_encoded_posts=12), expected, check_exact=True)
