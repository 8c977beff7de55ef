"""Sample files, kept outside the repository, that all hold the same 28 posts."""

from pathlib import Path

import pandas as pd
import pytest

from fedevent.data.messages import parse_messages
from fedevent.data.read_options import ReadOptions
from fedevent.data.text import normalize_text

DIRECTORY = Path(__file__).parents[2].parent / "shared" / "cases" / "files"
pytestmark = pytest.mark.skipif(not DIRECTORY.is_dir(), reason=f"{DIRECTORY} is absent")

OPTIONS = {
    "markup_mastodon_html.csv": {"columns": {"text": "content"}},
    "time_short_year.csv": {"dayfirst": False},
}
FIRST_TIMES = {
    "time_compact.csv": "2024-03-05 14:02Z",
    "time_chinese.csv": "2024-03-05 14:02Z",
    "time_short_year.csv": "2024-03-05 14:02Z",
    "time_est.csv": "2024-01-14 14:02Z",
    "time_pm_us.csv": "2026-03-15 13:10Z",
    "time_rfc822_may.csv": "2024-05-31 14:02Z",
}
PATTERNS = (
    "compressed.* encoding_utf16.* layout_*.* layout_*/* loss_*.t?? loss_two* markup_* "
    "placeholder_* time_*"
)
PATHS = sorted(path for pattern in PATTERNS.split() for path in DIRECTORY.glob(pattern))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_sample_matches_baseline(path):
    baseline_name = "baseline_zh.csv" if "weibo" in path.name else "baseline.csv"
    expected = parse_messages(DIRECTORY / baseline_name)
    actual = parse_messages(path, ReadOptions(**OPTIONS.get(path.name, {})))[:28]
    texts = [normalize_text(text).replace('"', "") for text in actual["text"]]
    assert texts == list(map(normalize_text, expected["text"]))
    first_time = pd.Timestamp(FIRST_TIMES.get(path.name, "2024-03-14 14:02Z")).timestamp()
    expected_times = expected["time"] - expected["time"][0] + first_time
    if path.name in ("time_blank.csv", "time_year_0001.csv"):
        expected_times[9] = None
    pd.testing.assert_series_equal(actual["time"], expected_times, check_exact=True)
