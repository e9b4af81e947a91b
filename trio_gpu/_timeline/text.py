"""The lanes as text, and under them a table, since most bars are too short to hold a name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .labels import columns, omissions, printable, seconds, shortened
from .rows import Row, bars, few_rows, longest
from .spans import Section
from .totals import totals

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
