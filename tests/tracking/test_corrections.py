"""Corrections apply to the intended events, and carry forward to later messages."""

import pandas as pd
import pytest
from conftest import WORDS
from stream_builder import build_stream, cluster_by_label, get_topic_events

from fedevent import EventDetector
from fedevent.errors import FedEventError

MONDAY = build_stream({14: {0: 5, 1: 4, 2: 3}})  # the event ids equal the topics
TUESDAY = build_stream({15: {0: 2, 1: 6, 2: 2}})
GROWN_MONDAY = pd.concat([MONDAY, build_stream({14: {1: 3, 2: 5}}, "15:00").assign(id=range(8))])


@pytest.fixture
def detector(lexical_model):
    return EventDetector(lexical_model, mapper=cluster_by_label).fit(MONDAY)


@pytest.fixture
def export(detector, tmp_path, request):
    """Monday's `messages.csv`. Release 0.1.0 wrote no `run_key` column."""
    detector.write(tmp_path)
    table = pd.read_csv(tmp_path / "messages.csv", dtype=str)
    return table if getattr(request, "param", True) else table.drop(columns="run_key")


for_both_formats = pytest.mark.parametrize("export", [True, False], indirect=True)


def edit_events(export, replacements):
    return export.assign(event=export["event"].replace(replacements))


@pytest.mark.parametrize(("is_late", "export"), [(False, True), (True, False)], indirect=["export"])
@pytest.mark.parametrize(
    ("replacements", "expected", "expected_names"),
    [
        ({"1": "Fire"}, [0, 1, 2], {1: "Fire"}),
        ({"1": "0"}, [0, 0, 2], {}),
        ({"1": "Fire", "2": "Fire"}, [0, 1, 1], {1: "Fire"}),
        ({"1": "Fire", "2": "1"}, [0, 1, 1], {1: "Fire"}),
        ({"0": "1", "1": "0"}, [1, 0, 2], {}),
        ({"1": None}, [0, -1, 2], {}),
    ],
)
def test_later_messages_follow_a_corrected_event(
    detector, export, replacements, expected, expected_names, is_late, tmp_path
):
    if is_late:
        detector.partial_fit(TUESDAY)
    detector.partial_fit(TUESDAY, corrections=edit_events(export, replacements))
    detector.save(tmp_path / "state")
    detector = EventDetector.load(tmp_path / "state", mapper=cluster_by_label)
    detector.partial_fit(build_stream({day: {0: 2, 1: 2, 2: 2} for day in (16, 17)}))
    assert get_topic_events(detector) == {topic: {event} for topic, event in enumerate(expected)}
    names = detector.events().set_index("event")["name"]
    assert names[names != ""].to_dict() == expected_names


def test_merge_outlasts_the_tracker_memory(detector, export):
    detector.correct(edit_events(export, {"1": "0"}))
    detector.partial_fit(build_stream({day: {0: 2, 1: 2} for day in range(15, 25)}))
    assert get_topic_events(detector) == {0: {0}, 1: {0}, 2: {2}}


def test_repeated_corrections_change_nothing(detector, export):
    corrections = edit_events(export, {"0": "Fire", "2": "1"})
    expected = detector.partial_fit(TUESDAY, corrections=corrections).timeline_.messages
    pd.testing.assert_frame_equal(detector.correct(corrections).timeline_.messages, expected)


def test_id_of_a_merged_event_is_not_reused(detector, export):
    detector.partial_fit(build_stream({15: {3: 2}}), corrections=edit_events(export, {"2": "0"}))
    assert get_topic_events(detector)[3] == {3}


@for_both_formats
def test_event_ids_of_another_run_are_translated(detector, export):
    assert get_topic_events(detector.fit(GROWN_MONDAY)) == {0: {2}, 1: {1}, 2: {0}}
    detector.correct(edit_events(export, {"1": "0"}))
    assert get_topic_events(detector) == {0: {2}, 1: {2}, 2: {0}}


@for_both_formats
def test_event_id_of_another_run_without_its_rows_is_rejected(detector, export):
    corrections = edit_events(export, {"2": "0"}).query("detected == '2'")
    with pytest.raises(FedEventError, match="event 0 cannot be identified"):
        detector.fit(GROWN_MONDAY).correct(corrections)
    assert get_topic_events(detector.fit(MONDAY).correct(corrections))[2] == {0}


def test_another_run_is_recognized_when_the_edited_event_has_the_same_id(detector, export):
    corrections = edit_events(export, {"1": "0"}).query("detected == '1'")
    with pytest.raises(FedEventError, match="event 0 cannot be identified"):
        detector.fit(GROWN_MONDAY).correct(corrections)


def test_target_event_that_has_split_is_rejected(detector, export):
    detector.fit(MONDAY.assign(event=MONDAY["event"].mask(MONDAY["id"] < "14-1-2", 0)))
    with pytest.raises(FedEventError, match="event 1 no longer form one event"):
        detector.correct(edit_events(export, {"2": "1"}))


@for_both_formats
def test_deleted_rows_do_not_move_with_an_edited_row(detector, export):
    detector.correct(edit_events(export[:4], {"0": "2"}))
    assert detector.labels_[MONDAY["event"] == 0].tolist() == [2, 2, 0, 0, 0]


def test_corrections_may_refer_to_the_new_input(detector):
    corrections = pd.DataFrame({"id": ["15-2-0"], "event": "Fire"})
    detector.partial_fit(TUESDAY[TUESDAY["event"] == 2], corrections=corrections)
    assert detector.labels_.tolist() == [3, 2]


def test_similar_posts_follow_a_correction_that_splits_an_event(detector):
    texts = [
        f"{' '.join(WORDS[start : start + 5])} {WORDS[99 + index]}"
        for start in (40, 50)
        for index in range(6)
    ]
    messages = pd.DataFrame({"text": texts, "event": 0})
    detector.fit(messages).correct(pd.DataFrame({"id": [6, 7], "event": "Fire"}))
    assert detector.labels_.tolist() == [0] * 6 + [1] * 6
    assert detector.events()["name"].tolist() == ["", "Fire"]
    detector.correct(pd.DataFrame({"id": [0], "event": None})).partial_fit(messages)
    assert detector.labels_.tolist() == [-1] + [0] * 5 + [1] * 6
    later_messages = messages.assign(
        text=messages["text"] + " bad", event=[0] * 6 + [1] * 6, block=1
    )
    assert detector.partial_fit(later_messages).labels_.tolist() == [0] * 6 + [1] * 6
    with pytest.raises(FedEventError, match="line 1: there is not exactly one message"):
        detector.correct(pd.DataFrame({"id": [12], "event": 0}))


def test_output_with_unapplied_edits_is_not_replaced(detector, tmp_path):
    detector.set_params(encoding="gbk").write(tmp_path)
    file = tmp_path / "messages.csv"
    for event in "Lũ lụt", "Bão", None, "1":  # successive corrections of one message
        table = pd.read_csv(file, dtype=str)
        table.loc[0, "event"] = event
        table.to_csv(file, index=False)
        with pytest.raises(FedEventError, match="corrections that would be lost"):
            detector.write(tmp_path)
        detector.correct(file).write(tmp_path)
        assert (event in detector.events()["name"].tolist()) == (event in ("Lũ lụt", "Bão"))
