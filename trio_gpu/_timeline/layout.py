"""What the drawings share: spans sorted into rows, thinned to fit, and labelled."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .spans import Section, Span

Group = Literal["task", "batch", "sync", "device"]

_GROUPS: dict[str, Group] = {
    "call": "task",
    "wait": "task",
    "function": "task",
    "batch": "batch",
    "sync": "sync",
    "kernel": "device",
    "copy": "device",
}
#: The most rows that a drawing gives each group, and what it calls those that share the last one.
_ROOM: dict[Group, tuple[int, str]] = {
    "task": (8, "tasks"),
    "batch": (1, "batchers"),
    "sync": (3, "contexts' syncs"),
    "device": (6, "contexts"),
}

LONGEST_NAME = 200


class Row(NamedTuple):
    group: Group
    name: str
    #: In order of their starts.
    spans: list[Span]


def every_row(section: Section) -> list[Row]:
    """A row for each task, one for batches, and two for each context: syncs, and device work."""
    found: dict[Group, dict[object, Row]] = {group: {} for group in _ROOM}
    for span in sorted(section.spans, key=_start):
        group = _GROUPS[span.kind]
        key = (span.task_name, span.task_id) if group == "task" else span.context
        if key not in found[group]:
            name = span.task_name if group == "task" else span.context
            found[group][key] = Row(group, f"sync of {name}" if group == "sync" else name, [])
        found[group][key].spans.append(span)
    return [row for rows in found.values() for row in sorted(rows.values(), key=_place)]


def _place(row: Row) -> tuple[bool, str]:
    """By name, since Trio shuffles its tasks: "main" first, and "fork 9" before "fork 10"."""
    padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(12), row.name[:LONGEST_NAME])
    return not row.name.endswith("main"), padded


def few_rows(section: Section) -> list[Row]:
    """As `every_row`, but rows that do not fit are merged into one, named like "5 more tasks"."""
    rows, everything = [], every_row(section)
    for group, (room, noun) in _ROOM.items():
        own = [row for row in everything if row.group == group]
        if len(own) > room:
            own, rest = own[: room - 1], own[room - 1 :]
            spans = sorted((span for row in rest for span in row.spans), key=_start)
            own.append(Row(group, f"{len(rest):,} more {noun}", spans))
        rows += own
    return rows


def _start(span: Span) -> float:
    return span.start


@dataclass
class Bar:
    """One span, or several that would be drawn on top of each other."""

    first: Span
    left: float
    right: float
    count: int = 1


def bars(spans: Iterable[Span], origin: float, scale: float, grain: float) -> list[Bar]:
    """Place spans at `scale` units a second. No two bars start within `grain` of each other."""
    placed: list[Bar] = []
    for span in spans:
        left, right = (span.start - origin) * scale, (span.end - origin) * scale
        last = placed[-1] if placed else None
        if last and (left < last.right - grain or left < last.left + grain):
            last.right = max(last.right, right)
            last.count += 1
        else:
            placed.append(Bar(span, left, max(left, right)))
    return placed


def longest(sections: Iterable[Section]) -> float:
    """The seconds that the time axis must cover."""
    return max([1e-6, *(section.duration for section in sections)])


def ticks(duration: float, most: int) -> list[float]:
    """Round times from 0 up to `duration`."""
    power = 10.0 ** math.floor(math.log10(duration / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if duration / (power * factor) <= most)
    return [step * i for i in range(int(duration / step) + 1)]


def seconds(value: float, *, like: float | None = None) -> str:
    """A time, in the unit that suits `like`, or else itself."""
    size = value if like is None else like
    factor, unit = (1, "s") if size >= 1 else (1e3, "ms") if size >= 1e-3 else (1e6, "µs")
    value *= factor
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def omissions(section: Section) -> str:
    if not section.spans:
        return "Nothing has been recorded."
    if section.dropped:
        return f"The first {section.dropped:,} spans were dropped, to bound memory."
    return ""


def printable(name: str) -> str:
    """A user's name, with control characters and lone surrogates spelled out as escapes."""
    if len(name) > LONGEST_NAME:
        name = name[: LONGEST_NAME - 1] + "…"
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def columns(text: str) -> int:
    """Its width in a terminal."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def shortened(name: str, room: int) -> str:
    """Cut a name to `room` columns. Trio names tasks by dotted paths, so we keep the end."""
    name = printable(name)
    if columns(name) <= room:
        return name
    name = name.rpartition("<locals>.")[2] or name
    if columns(name) <= room:
        return name
    while columns(name) >= room:
        name = name[1:]
    return "…" + name
