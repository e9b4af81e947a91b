"""The lanes as a picture. It brings its own background, so it can be read on any page."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from .layout import (
    Bar,
    Row,
    bars,
    columns,
    few_rows,
    longest,
    omissions,
    printable,
    seconds,
    shortened,
    ticks,
)
from .spans import Section

_WIDTH, _MARGIN = 900, 24
_NAMES, _LEFT, _RIGHT = 72, 224, _WIDTH - _MARGIN - 8
_ROW, _BAR = 24, 18
#: The width of a character in a bar's label, at most.
_LETTER = 6.8
#: With more syncs than this, a line down from each would hide the rest.
_MOST_SYNC_LINES = 12

#: Each task's colour. All bear white text, and stand out from both backgrounds.
_COLOURS = ("#2f6fdb", "#0f8a72", "#8957d6", "#cf4580", "#c4561d", "#1484a8", "#66801a", "#8d6b52")
_GREY = "#6e7781"

_STYLE = """
text { font-family: "Segoe UI", Helvetica, Arial, sans-serif; font-size: 12px; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .band { fill: #f3f5f8 } .grid { stroke: #dfe4ea }
.title { font-size: 15px; font-weight: 600 } .side { font-weight: 600 } .quiet { fill: #59636e }
.label { font-size: 11px } .on-kernel, .on-function, .on-batch { fill: #ffffff }
.on-sync { fill: #1f2328 }
.wait { fill-opacity: .16 } .copy { fill-opacity: .55 } .sync { fill: #f2b632 }
.release { stroke: #c98a00; stroke-dasharray: 3 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .quiet { fill: #9198a1 } .wait { fill-opacity: .28 }
  .card { fill: #0d1117; stroke: #3d444d } .band { fill: #171d26 } .grid { stroke: #29303a }
}
"""


def draw(sections: Sequence[Section]) -> str:
    picture = _Picture(longest(sections))
    for section in sections:
        picture.add_section(section)
    picture.add_legend()
    height = picture.y + _MARGIN - 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="CPU and GPU timeline">',
            f"<style>{_STYLE}</style>",
            f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>',
            *picture.parts,
            "</svg>\n",
        ]
    )


class _Picture:
    """Drawn from the top down. All text goes through `_text` or `_box`, which escape it."""

    def __init__(self, duration: float) -> None:
        self.parts: list[str] = []
        self.y = _MARGIN - 8
        self._duration, self._scale = duration, (_RIGHT - _LEFT) / duration
        self._colours: dict[str, str] = {}

    def add_section(self, section: Section) -> None:
        if section.title:
            self._text(_MARGIN, self.y + 16, section.title, "title")
            self._text(_WIDTH - _MARGIN, self.y + 16, section.subtitle, "quiet", "end")
            self.y += 26
        rows, origin, top = few_rows(section), section.start, self.y
        for name in (row.name for row in rows if row.group == "task"):
            self._colours.setdefault(name, _COLOURS[len(self._colours) % len(_COLOURS)])
        self._add_side("CPU", [row for row in rows if row.group != "device"], origin)
        self._add_side("GPU", [row for row in rows if row.group == "device"], origin)
        syncs = [span for span in section.spans if span.kind == "sync"]
        if len(syncs) <= _MOST_SYNC_LINES:
            for span in syncs:
                self._line(_LEFT + (span.end - origin) * self._scale, top, self.y - 4, "release")
        if rows:
            for time in ticks(self._duration, 8):
                label = seconds(time, like=self._duration) if time else "0"
                self._text(_LEFT + time * self._scale, self.y + 10, label, "quiet label", "middle")
            self.y += 26
        if note := omissions(section):
            self._text(_MARGIN, self.y + 14, note, "quiet")
            self.y += 24

    def _add_side(self, side: str, rows: list[Row], origin: float) -> None:
        if not rows:
            return
        top, height = self.y, len(rows) * _ROW + 6
        self._box(_MARGIN, top, _WIDTH - 2 * _MARGIN, height, "band", radius=5)
        for time in ticks(self._duration, 8):
            self._line(_LEFT + time * self._scale, top, top + height, "grid")
        self._text(_MARGIN + 8, top + 19, side, "side")
        for index, row in enumerate(rows):
            y = top + 6 + index * _ROW
            self._text(_NAMES, y + 13, shortened(row.name, 24), "quiet")
            for kind in ("wait", "call", "function", "batch", "sync", "copy", "kernel"):
                spans = (span for span in row.spans if span.kind == kind)
                for bar in bars(spans, origin, self._scale, 3):
                    self._add_bar(bar, y)
        self.y += height + 4

    def _add_bar(self, bar: Bar, y: float) -> None:
        span, x, width = bar.first, _LEFT + bar.left, max(bar.right - bar.left - 0.5, 1.5)
        label = "waiting" if span.kind == "wait" else printable(span.label)
        if bar.count > 1:
            label = tip = f"{bar.count:,} spans"
        else:
            tip = f"{shortened(label, 60)}: {seconds(span.end - span.start)}"
        self._box(x, y, width, _BAR, span.kind, self._colours.get(span.task_name, _GREY), tip)
        if span.kind != "call" and columns(label) * _LETTER + 10 <= width:
            self._text(x + 6, y + 13, label, f"label on-{span.kind}")

    def add_legend(self) -> None:
        x = _MARGIN
        for kind, width, meaning in (
            ("call", 3, "queueing work"),
            ("wait", 22, "task waiting"),
            ("sync", 22, "real sync"),
            ("copy", 22, "copy"),
            ("kernel", 22, "kernel"),
        ):
            self._box(x, self.y + 8, width, 12, kind, _GREY)
            self._text(x + width + 6, self.y + 18, meaning, "quiet")
            x += width + 30 + round(len(meaning) * 6.2)
        self._text(_WIDTH - _MARGIN, self.y + 18, "a colour for each task", "quiet", "end")
        self.y += 22

    def _box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        style: str,
        colour: str = _GREY,
        tip: str = "",
        radius: int = 2,
    ) -> None:
        title = f"<title>{escape(printable(tip))}</title>" if tip else ""
        self.parts.append(
            f'<rect class="{style}" x="{x:.1f}" y="{y:g}" width="{width:.1f}" height="{height:g}" '
            f'rx="{radius}" fill="{colour}">{title}</rect>'
        )

    def _line(self, x: float, top: float, bottom: float, style: str) -> None:
        self.parts.append(f'<path class="{style}" d="M{x:.1f} {top:g}V{bottom:g}"/>')

    def _text(self, x: float, y: float, text: str, style: str, anchor: str = "start") -> None:
        self.parts.append(
            f'<text class="{style}" x="{x:.1f}" y="{y:g}" text-anchor="{anchor}">'
            f"{escape(printable(text))}</text>"
        )
