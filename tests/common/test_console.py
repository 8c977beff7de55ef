from fedevent.common.console import format_score_table

SCORES = {"f1": 0.25, "nmi": 1, "ami": 0.5, "ari": 0.1234}


def test_score_table_layout():
    assert format_score_table("block", {"007": SCORES, "mean": SCORES}).splitlines() == [
        "block      F1     NMI     AMI     ARI",
        "007     0.250   1.000   0.500   0.123",
        "mean    0.250   1.000   0.500   0.123",
    ]


def test_score_table_marks_rows_without_labels():
    assert format_score_table("client", {"vi": None}).splitlines()[1] == "vi       no labels"
