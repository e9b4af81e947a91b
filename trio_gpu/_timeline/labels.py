"""The words in a drawing: times, notes, and users' names made safe and short."""

from __future__ import annotations

import unicodedata

from .spans import Section

LONGEST_NAME = 200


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
    """Trio names a task after its function's whole dotted path, so the end says the most."""
    name = printable(name)
    if columns(name) <= room:
        return name
    name = name.rpartition("<locals>.")[2] or name
    if columns(name) <= room:
        return name
    while columns(name) >= room:
        name = name[1:]
    return "…" + name
