"""Every span, in the Trace Event Format that ui.perfetto.dev reads."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence

from .layout import every_row, omissions, printable
from .spans import Section, Span


def draw(sections: Sequence[Section]) -> str:
    events: list[dict[str, object]] = []
    threads = itertools.count(2 * len(sections) + 1)
    for index, section in enumerate(sections):
        events += _events(section, 2 * index + 1, threads)
    notes = [note for section in sections if (note := omissions(section))]
    return json.dumps({"traceEvents": events, "otherData": {"notes": notes}}) + "\n"


def _events(section: Section, cpu: int, threads: Iterator[int]) -> Iterator[dict[str, object]]:
    """The CPU and the GPU are a process each, and each row is a thread of one of them."""
    gpu, origin = cpu + 1, section.start
    for pid, side in ((cpu, "CPU"), (gpu, "GPU")):
        name = f"{printable(section.title)}: {side}" if section.title else side
        if section.dropped:
            name += f" (the first {section.dropped:,} spans were dropped)"
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    for row in every_row(section):
        for track in _tracks(row.spans):
            place = {"pid": gpu if row.group == "device" else cpu, "tid": next(threads)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": printable(row.name)}}
            for span in track:
                start, end = (round((time - origin) * 1e9) for time in (span.start, span.end))
                yield {
                    "ph": "X",
                    "name": printable(span.label),
                    "cat": span.kind,
                    **place,
                    "ts": start / 1e3,
                    "dur": max(end - start, 0) / 1e3,
                    "args": {"context": span.context, "task": printable(span.task_name)},
                }


def _tracks(spans: list[Span]) -> list[list[Span]]:
    """Perfetto drops spans that partly overlap on one thread, as a large copy's syncs do."""
    tracks: list[list[Span]] = []
    for span in spans:
        for track in tracks:
            if track[-1].end <= span.start:
                track.append(span)
                break
        else:
            tracks.append([span])
    return tracks
