"""Rewrite the tables and plots of docs/performance.md from docs/figures.json."""

import json
import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator

from .harness import figure
from .sizes import BLOCKING, CROWDS, KINDS, PIPELINED, TARGETS

DOCS = Path(__file__).parent.parent / "docs"
HOMES = ("on the device", "pinned", "ordinary")
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
#: Each call that is measured over sizes and homes, and the row that has the same work on the host.
SWEEPS = {
    "AES-128-CTR": "OpenSSL AES-128-CTR, {cores}",
    "AES-128-GCM encrypt": "OpenSSL AES-128-GCM, {cores}",
    "Cobblestone-128 encrypt": "OpenSSL AES-128-GCM, {cores}",
    "merkle_root": "OpenSSL SHA-256, {cores}",
    "blake3": "the blake3 package, {size}, {cores}",
}
#: The labels of any more would overlap.
SIZE_TICKS = [n << 10 for n in (4, 16, 64, 256, 2 << 10, 6 << 10, 24 << 10)]
CORES = {"one core": ":", "all cores": "--"}
NUMBA_GAP = "heartbeat gap, plain numba: "
SERVERS = {"trio_gpu": "C0", "LitServe": "C1", "mosec": "C2"}
SERVER_MEASURES = {"answers": "answers a second", "p99": "p99 of the answers, ms"}


def markdown(header, lines):
    rule = ["---"] * len(header)
    return "\n".join("| " + " | ".join(line) + " |" for line in (header, rule, *lines))


def table(rows):
    lines = [(row["name"], f"{figure(row['value'])} {row['unit']}", row["note"]) for row in rows]
    if not any(note for _, _, note in lines):
        return markdown(("", "Measured"), [line[:2] for line in lines])
    return markdown(("", "Measured", "Note"), lines)


def sweep(rows, call):
    """{size in bytes: (its label, {home: row})}"""
    sizes = {}
    for row in rows:
        if match := re.fullmatch(rf"{call}, ((\d+) (.iB)), ({'|'.join(HOMES)})", row["name"]):
            sizes.setdefault(int(match[2]) * UNITS[match[3]], (match[1], {}))[1][match[4]] = row
    return dict(sorted(sizes.items()))


def on_the_host(rows, call, cores):
    """{size in bytes: GB/s}, for those sizes of a sweep at which the host was measured."""
    by_name = {row["name"]: row["value"] for row in rows}
    names = {
        size: SWEEPS[call].format(size=label, cores=cores)
        for size, (label, _) in sweep(rows, call).items()
    }
    return {size: by_name[name] for size, name in names.items() if name in by_name}


def first_win(rows, call, home, cores):
    theirs = on_the_host(rows, call, cores)
    for size, (label, homes) in sweep(rows, call).items():
        if home in homes and size in theirs and homes[home]["value"] > theirs[size]:
            return label
    return "never"


def wins(rows):
    lines = [
        (call, *(" / ".join(first_win(rows, call, home, n) for n in CORES) for home in HOMES))
        for call in SWEEPS
    ]
    return markdown(("Beats one core / all cores at", *map(str.capitalize, HOMES)), lines)


def load_sweep(rows):
    """{a number of connections: {(server, measure): row}}"""
    loads = {}
    for row in rows:
        if match := re.fullmatch(r"(\w+), (\d+) connections, (answers|p99)", row["name"]):
            loads.setdefault(int(match[2]), {})[match[1], match[3]] = row
    return dict(sorted(loads.items()))


def load_table(loads):
    lines = [
        (figure(count), server, *(sweep_cell(cells.get((server, m))) for m in SERVER_MEASURES))
        for count, cells in loads.items()
        for server in SERVERS
        if (server, "answers") in cells
    ]
    plot = "![Answers a second, and their p99, as the load rises](images/serving.svg)"
    return f"{plot}\n\n{markdown(('connections', 'server', *SERVER_MEASURES.values()), lines)}"


def size_sweep(rows):
    """{size in bytes: (its label, {a way, or a ratio of two: row})}"""
    sizes = {}
    for row in rows:
        if row["group"] == "sizes" and (match := re.fullmatch(r"((\d+) (.iB)), (.+)", row["name"])):
            sizes.setdefault(int(match[2]) * UNITS[match[3]], (match[1], {}))[1][match[4]] = row
    return dict(sorted(sizes.items()))


def size_table(sizes, corner, columns):
    """`columns` has the name of each one's rows, by its heading."""
    lines = [
        (label, *(sweep_cell(ways.get(name)) for name in columns.values()))
        for label, ways in sizes.values()
    ]
    return markdown((corner, *columns), [line for line in lines if any(line[1:])])


def size_tables(sizes):
    ratios = {name: name for name in (f"{ours} / {theirs}" for ours, theirs, *_ in TARGETS)}
    result = {
        "sizes, plot": "![Speed by size and by number of tasks, beside PyTorch](images/sizes.svg)",
        "sizes, ratios": size_table(sizes, "Times as fast", ratios),
    }
    for kind, blocking in KINDS.items():
        columns = {crowd: f"{kind}, {crowd}" for crowd in CROWDS}
        columns |= {BLOCKING: blocking, PIPELINED: PIPELINED}
        result[f"sizes, {kind}"] = size_table(sizes, f"{kind}, jobs/s", columns)
    return result


def tables(rows):
    """Each figure goes into one of them."""
    result, rest = {"wins": wins(rows)}, list(rows)
    by_name = {row["name"]: row for row in rows}
    for call in SWEEPS:
        lines = []
        for label, homes in sweep(rows, call).values():
            cells = [homes.get(home) for home in HOMES]
            rest = [row for row in rest if row not in cells]
            lines.append((label, *map(sweep_cell, cells)))
        result[call] = markdown((f"{call}, GB/s", *map(str.capitalize, HOMES)), lines)
    gaps = []
    for theirs in [row for row in rows if row["name"].startswith(NUMBA_GAP)]:
        case = theirs["name"].removeprefix(NUMBA_GAP)
        ours = by_name[f"heartbeat gap: {case}"]
        rest = [row for row in rest if row not in (ours, theirs)]
        gaps.append((case, figure(ours["value"]), figure(theirs["value"])))
    result["heartbeat"] = markdown(("Longest gap, ms", "trio_gpu", "Plain numba"), gaps)
    if sizes := size_sweep(rows):
        result |= size_tables(sizes)
        rest = [row for row in rest if not size_sweep([row])]
    if loads := load_sweep(rows):
        result["server"] = load_table(loads)
        rest = [row for row in rest if not load_sweep([row])]
    for group in {row["group"] for row in rest}:
        result[group] = table([row for row in rest if row["group"] == group])
    return result


def sweep_cell(row):
    if row is None:
        return ""
    return figure(row["value"]) + (f" ({row['note']})" if row["note"] else "")


def plot_sizes(rows):
    """A column for each kind of job: its speed above, and that beside blocking PyTorch's below."""
    sizes = size_sweep(rows)
    picture, grid = plt.subplots(
        2, len(KINDS), figsize=(11, 6.6), sharex=True, sharey="row", layout="constrained"
    )

    def rates(way):
        return {size: ways[way]["value"] for size, (_, ways) in sizes.items() if way in ways}

    for (above, below), (kind, blocking) in zip(grid.T, KINDS.items(), strict=True):
        lines = [
            (f"trio_gpu, {crowd}", rates(f"{kind}, {crowd}"), {"color": colour, "marker": "."})
            for crowd, colour in zip(CROWDS, ("C2", "C0", "C1"), strict=True)
        ]
        theirs = rates(blocking)
        lines.append((PIPELINED, rates(PIPELINED), {"color": "0.25", "linestyle": "--"}))
        lines.append((BLOCKING, theirs, {"color": "0.25", "linestyle": ":"}))
        for name, line, style in lines:
            speeds = [size * rate / 1e9 for size, rate in line.items()]
            above.loglog(list(line), speeds, label=name, **style)
            ratios = {size: rate / theirs[size] for size, rate in line.items() if size in theirs}
            below.semilogx(list(ratios), list(ratios.values()), **style)
        above.set_title(kind)
        below.set_xlabel("the size of an array")
    ticks = [size for size in sizes if size in SIZE_TICKS]
    for axes in grid.flat:
        axes.set_xticks(ticks, [sizes[size][0].replace(" ", "\n") for size in ticks])
        axes.minorticks_off()
        axes.grid(color="0.92")
    grid[0, 0].yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    grid[0, 0].yaxis.set_major_formatter("{x:g}")
    grid[0, 0].set_ylabel("GB/s, each way")
    grid[1, 0].set(ylabel="times as fast as blocking PyTorch", ylim=(0, None))
    picture.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return picture


def plot_sweeps(rows):
    picture, grid = plt.subplots(2, 3, figsize=(10, 6.4), sharey=True, layout="constrained")
    *panels, spare = grid.flat
    for axes, call in zip(panels, SWEEPS, strict=True):
        sizes = sweep(rows, call)
        for home in HOMES:
            ours = {size: row[home]["value"] for size, (_, row) in sizes.items() if home in row}
            axes.loglog(list(ours), list(ours.values()), "o-", label=home)
        for cores, style in CORES.items():
            theirs = on_the_host(rows, call, cores)
            axes.loglog(
                list(theirs), list(theirs.values()), style, color="0.3", label=f"the host, {cores}"
            )
        axes.set_xticks(list(UNITS.values())[1:], [f"1 {unit}" for unit in list(UNITS)[1:]])
        axes.minorticks_off()
        axes.set_title(call)
    for axes in grid[:, 0]:
        axes.set_ylabel("GB/s")
    spare.axis("off")
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center")
    return picture


def plot_serving(rows):
    loads = load_sweep(rows)
    picture, panels = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for axes, (measure, title) in zip(panels, SERVER_MEASURES.items(), strict=True):
        for server, colour in SERVERS.items():
            # A server that answered no one under some load has no p99 there.
            line = {
                count: cells[server, measure]["value"]
                for count, cells in loads.items()
                if (server, measure) in cells
            }
            if line:
                axes.semilogx(list(line), list(line.values()), "o-", color=colour, label=server)
        axes.set(title=title, xlabel="connections")
        axes.set_xticks(list(loads), map(figure, loads))
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    panels[0].set_ylim(bottom=0)
    panels[1].set_yscale("log")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return picture


def rewritten(page, rows):
    made = defaultdict(lambda: "Not measured yet.", tables(rows))
    pattern = r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page, flags=re.DOTALL)


def saved_rows():
    """Without those of peers that were skipped."""
    rows = json.loads((DOCS / "figures.json").read_text())["rows"]
    return [row for row in rows if "value" in row]


def main():
    rows = saved_rows()
    page = DOCS / "performance.md"
    page.write_text(rewritten(page.read_text(), rows))
    plt.rcParams.update({"svg.hashsalt": "0", "svg.fonttype": "none"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    plots = {"crypto": plot_sweeps}
    if size_sweep(rows):
        plots["sizes"] = plot_sizes
    if load_sweep(rows):
        plots["serving"] = plot_serving
    for name, plot in plots.items():
        plot(rows).savefig(
            DOCS / "images" / f"{name}.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
