"""The table and the plot of the server under load, from made-up figures."""

from collections import Counter

import pytest

from benchmarks import serving
from benchmarks.harness import Report
from benchmarks.http_load import Results

publish = pytest.importorskip("benchmarks.publish")


@pytest.fixture
def rows():
    report = Report()
    report.begin("serving", "no device")
    report.add("trio_gpu / mosec, 300 connections", 7, "x")
    for server, count, answers, p99 in [
        ("trio_gpu", 3000, 999, 12),
        ("trio_gpu", 300, 250, 11),
        ("mosec", 300, 240, 21),
        ("mosec", 3000, 0, None),
    ]:
        report.add(f"{server}, {count} connections, answers", answers, "req/s")
        if p99:
            report.add(f"{server}, {count} connections, p99", p99, "ms")
    return report.rows


def test_the_table_has_a_line_for_each_server_and_load(rows):
    tables = publish.tables(rows)
    assert tables["server"].splitlines()[4:] == [
        "| 300 | trio_gpu | 250 | 11 |",
        "| 300 | mosec | 240 | 21 |",
        "| 3,000 | trio_gpu | 999 | 12 |",
        "| 3,000 | mosec | 0 |  |",
    ]
    assert tables["serving"].splitlines()[2:] == ["| trio_gpu / mosec, 300 connections | 7 x |"]


def test_the_plot_has_a_line_for_each_server_that_was_measured(rows):
    panels = publish.plot_serving(rows).axes
    assert [[line.get_xydata().tolist() for line in axes.lines] for axes in panels] == [
        [[[300, 250], [3000, 999]], [[300, 240], [3000, 0]]],
        [[[300, 11], [3000, 12]], [[300, 21]]],
    ]


@pytest.mark.parametrize(("embedding", "status"), [([0.0, 1.0], 200), ([1.0, 0.0], 500)])
def test_a_wrong_embedding_or_status_is_noticed(embedding, status):
    results = Results([0.1], [(0, embedding)], Counter([status]))
    with pytest.raises(AssertionError, match="wrong result"):
        serving.report_load(Report(), "a server", [results], [[1.0, 0.0]], 1)
