"""The lanes as text, and under them a table, since most bars are too short to hold a name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .layout import Row, bars, columns, few_rows, longest, omissions, printable, seconds, shortened
from .spans import Section

_NAME = 24
_CELLS = 50
_TABLE_NAME = 44
#: Later kinds are drawn over earlier ones.
_MARKS = {
    "wait": "·",
    "call": "▌",
    "function": "▓",
    "batch": "▒",
    "sync": "═",
    "copy": "░",
    "kernel": "█",
}
_LEGEND = "▌ queueing   · waiting   ═╡ real sync   ░ copy   █ kernel"
#: These are in the legend only if there are any.
_RARE = {"function": "   ▓ run_sync", "batch": "   ▒ batch"}

#: These keep the table to a screenful. A server may copy a different size for every request.
_MOST_KERNELS = 40
_MOST_SIZES = 4


def draw(sections: Sequence[Section]) -> str:
    duration = longest(sections)
    lines = []
    for section in sections:
        if section.title:
            lines.append(printable(section.title))
        origin, side = section.start, ""
        for row in few_rows(section):
            previous, side = side, "GPU" if row.group == "device" else "CPU"
            name = _padded(row.name, _NAME)
            lane = _lane(row, origin, _CELLS / duration)
            lines.append(f"{side if side != previous else '':3} {name}│{lane}│")
        if note := omissions(section):
            lines.append(note)
    if any(section.spans for section in sections):
        lines.append(f"{'':{4 + _NAME}}0{seconds(duration):>{_CELLS + 1}}")
        kinds = {span.kind for section in sections for span in section.spans}
        lines.append(f"    {_LEGEND}" + "".join(_RARE[kind] for kind in _RARE if kind in kinds))
    for section in sections:
        lines += _table(section)
    return "\n".join(lines)


def _padded(name: str, room: int) -> str:
    name = shortened(name, room)
    return name + " " * (room - columns(name))


def _table(section: Section) -> Iterator[str]:
    if rows := totals(section):
        yield ""
        yield f"{_padded(section.title, 4 + _TABLE_NAME)}{'count':>8}{'total':>12}{'longest':>12}"
    for kind, name, times in rows:
        figures = f"{len(times):8,}{seconds(sum(times)):>12}{seconds(max(times)):>12}"
        yield f"  {_MARKS[kind]} {_padded(name, _TABLE_NAME)}{figures}"


def _lane(row: Row, origin: float, scale: float) -> str:
    cells = [" "] * _CELLS
    for kind, mark in _MARKS.items():
        for bar in bars((span for span in row.spans if span.kind == kind), origin, scale, 0.5):
            left = min(round(bar.left), _CELLS - 1)
            follows = left > 0 and cells[left - 1] == mark
            right = min(max(round(bar.right), left + 1), _CELLS)
            cells[left:right] = mark * (right - left)
            if kind == "sync":
                cells[right - 1] = "╡"
            elif kind in ("kernel", "function", "batch") and bar.count == 1 and right - left > 2:
                if follows:
                    cells[left] = "▐"  # a gap, to tell it from the one before
                label = f" {printable(bar.first.label)} "
                if label.isascii() and len(label) + 2 <= right - left:
                    cells[left + 1 : left + 1 + len(label)] = label
    return "".join(cells)


class Total(NamedTuple):
    kind: str
    name: str
    #: The seconds that each one took.
    times: list[float]


def totals(section: Section) -> list[Total]:
    """The kernels, copies, functions and batches, each with those that took most time first."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for span in section.spans:
        found[span.kind][span.label].append(span.end - span.start)

    # A copy's label is a word, such as "upload", and then its size.
    by_word: dict[str, list[Total]] = defaultdict(list)
    for label, times in found["copy"].items():
        by_word[label.partition(" ")[0]].append(Total("copy", label, times))
    copies: list[Total] = []
    for word, sizes in by_word.items():
        few = len(sizes) <= _MOST_SIZES
        copies += sizes if few else [_merged(sizes, f"{word}, {len(sizes):,} sizes")]
    batches = [time for times in found["batch"].values() for time in times]
    on_host = _longest("function", found["function"])
    on_host += [Total("batch", "batches", batches)] if batches else []
    return _longest("kernel", found["kernel"]) + _by_time(copies) + on_host


def _longest(kind: str, times: dict[str, list[float]]) -> list[Total]:
    rows = _by_time(Total(kind, *each) for each in times.items())
    if len(rows) > _MOST_KERNELS:
        rest = rows[_MOST_KERNELS - 1 :]
        rows[_MOST_KERNELS - 1 :] = [_merged(rest, f"{len(rest):,} more {kind}s")]
    return rows


def _by_time(rows: Iterable[Total]) -> list[Total]:
    return sorted(rows, key=lambda row: sum(row.times), reverse=True)


def _merged(rows: list[Total], name: str) -> Total:
    return Total(rows[0].kind, name, [time for row in rows for time in row.times])
