"""Rewrite the tables and plots of the README and docs/performance.md from docs/figures.json."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

from .harness import figure
from .plots import CORES, HOMES, SWEEPS, draw, load_sweep, on_the_host, size_sweep, sweep

DOCS = Path(__file__).parent.parent / "docs"
PAGES = DOCS / "performance.md", DOCS.parent / "README.md"
TEMPLATES = Path(__file__).with_name("tables.md")
NOT_MEASURED = "Not measured yet."


def filled(template, groups):
    """`groups` has each group's figures by name."""

    def fill(cell):
        try:
            return cell.format_map(groups)
        except KeyError:
            return " "

    heading, rule, *lines = template.splitlines()
    lines = [
        "|".join(map(fill, line.split("|")))
        for line in lines
        if fill(re.search("{.*?}", line)[0]).strip()
    ]
    return "\n".join([heading, rule, *lines]) if lines else NOT_MEASURED


def first_win(rows, call, home, cores):
    """A host with all its cores may still use only one, which is faster for a small size."""
    theirs, alone = on_the_host(rows, call, cores), on_the_host(rows, call, "one core")
    for size, (label, homes) in sweep(rows, call).items():
        best = max(theirs.get(size, math.inf), alone.get(size, 0))
        if home in homes and homes[home]["value"] > best:
            return label
    return "never"


def wins(rows):
    lines = [("Beats one core / all cores at", *map(str.capitalize, HOMES)), ["---"] * 4]
    lines += [
        (call, *(" / ".join(first_win(rows, call, home, n) for n in CORES) for home in HOMES))
        for call in SWEEPS
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(rows):
    """What goes between each `<!-- figures: name -->` and its `<!-- end -->`, by name."""
    groups = defaultdict(dict)
    for row in rows:
        groups[row["group"]][row["name"]] = figure(row["value"])
    templates = re.findall(r"^## (\w+)\n\n(.*?)\n(?=\n|\Z)", TEMPLATES.read_text(), re.M | re.S)
    by_size = "![Speed by size and by number of tasks, beside PyTorch](images/sizes.svg)"
    by_load = "![Answers a second, and their p99, as the load rises](images/serving.svg)"
    return {name: filled(template, groups) for name, template in templates} | {
        "wins": wins(rows),
        "plot of sizes": by_size if size_sweep(rows) else NOT_MEASURED,
        "plot of servers": by_load if load_sweep(rows) else NOT_MEASURED,
    }


def rewritten(page, rows):
    made, pattern = tables(rows), r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page, flags=re.DOTALL)


def saved_rows():
    """Without those of peers that were skipped."""
    rows = json.loads((DOCS / "figures.json").read_text())["rows"]
    return [row for row in rows if "value" in row]


def main():
    rows = saved_rows()
    for page in PAGES:
        page.write_text(rewritten(page.read_text(), rows))
    draw(rows, DOCS / "images")


if __name__ == "__main__":
    main()
