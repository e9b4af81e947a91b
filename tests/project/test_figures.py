"""The manual's tables and plots: from the saved figures, and from made-up ones."""

import json
import re
from collections import Counter

import pytest

from benchmarks import serving, sizes
from benchmarks.__main__ import GROUPS
from benchmarks.harness import KIB, Report
from benchmarks.http_load import Results

publish = pytest.importorskip("benchmarks.publish")
plots = pytest.importorskip("benchmarks.plots")


def test_the_manual_shows_the_saved_figures():
    rows, pages = publish.saved_rows(), [page.read_text() for page in publish.PAGES]
    assert [publish.rewritten(page, rows) for page in pages] == pages
    assert all(f"<!-- figures: {name} -->" in "".join(pages) for name in publish.tables(rows))


def test_the_saved_figures_have_every_row_that_a_table_names():
    rows = json.loads((publish.DOCS / "figures.json").read_text())["rows"]
    named = re.findall(r"{(\w+)\[(.*?)\]}", publish.TEMPLATES.read_text().partition("\n## ")[2])
    missing = set(named) - {(row["group"], row["name"]) for row in rows}
    skipped = [row["name"].replace("_", "-") for row in rows if "skipped" in row]
    assert [name for _, name in missing if not any(peer in name for peer in skipped)] == []


def test_every_group_has_a_figure_in_the_manual():
    templates = publish.TEMPLATES.read_text()
    assert [group for group in GROUPS if f"{{{group}[" not in templates] == []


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


def test_what_was_not_measured_is_left_out_of_a_table():
    template = "||a|b|\n|-|-|-|\n| x | {g[x, a]} ms | {g[x, b]} ms |\n| y | {g[y]} | {g[x, a]} |"
    assert publish.filled(template, {"g": {"x, a": "7"}}).splitlines()[2:] == ["| x | 7 ms | |"]
    assert publish.filled(template, {}) == publish.NOT_MEASURED


def test_the_sizes_are_drawn_beside_blocking_pytorch():
    report = Report()
    report.begin("sizes", "no device")
    for size, ours, theirs in ("2 MiB", 600, 200), ("4 KiB", 4000, 2000):
        report.add(f"{size}, three calls, 16 tasks", ours, "jobs/s")
        report.add(f"{size}, {sizes.BLOCKING}", theirs, "jobs/s")
    ratios = plots.plot_sizes(report.rows).axes[-1].lines[1]
    assert ratios.get_xydata().tolist() == [[4 * KIB, 2], [2048 * KIB, 3]]


def test_the_plot_has_a_line_for_each_server_that_was_measured(rows):
    panels = plots.plot_serving(rows).axes
    assert [[line.get_xydata().tolist() for line in axes.lines] for axes in panels] == [
        [[[300, 250], [3000, 999]], [[300, 240], [3000, 0]]],
        [[[300, 11], [3000, 12]], [[300, 21]]],
    ]


@pytest.mark.parametrize(("embedding", "status"), [([0.0, 1.0], 200), ([1.0, 0.0], 500)])
def test_a_wrong_embedding_or_status_is_noticed(embedding, status):
    results = Results([0.1], [(0, embedding)], Counter([status]))
    with pytest.raises(AssertionError, match="wrong result"):
        serving.report_load(Report(), "a server", [results], [[1.0, 0.0]], 1)
