"""Adding up the time of each kernel, copy and function, and of the batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .spans import Section

#: These keep the table to a screenful. A server may copy a different size for every request.
_MOST_KERNELS = 40
_MOST_SIZES = 4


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
