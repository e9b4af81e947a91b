"""The plots of the manual, and the sweeps over sizes and loads that they draw."""

import re

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator

from .harness import figure
from .sizes import BLOCKING, CROWDS, KINDS, PIPELINED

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
SERVERS = {"trio_gpu": "C0", "LitServe": "C1", "mosec": "C2"}
SERVER_MEASURES = {"answers": "answers a second", "p99": "p99 of the answers, ms"}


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


def load_sweep(rows):
    """{a number of connections: {(server, measure): row}}"""
    loads = {}
    for row in rows:
        if match := re.fullmatch(r"(\w+), (\d+) connections, (answers|p99)", row["name"]):
            loads.setdefault(int(match[2]), {})[match[1], match[3]] = row
    return dict(sorted(loads.items()))


def size_sweep(rows):
    """{size in bytes: (its label, {a way, or a ratio of two: row})}"""
    sizes = {}
    for row in rows:
        if row["group"] == "sizes" and (match := re.fullmatch(r"((\d+) (.iB)), (.+)", row["name"])):
            sizes.setdefault(int(match[2]) * UNITS[match[3]], (match[1], {}))[1][match[4]] = row
    return dict(sorted(sizes.items()))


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


def draw(rows, folder):
    plt.rcParams.update({"svg.hashsalt": "0", "svg.fonttype": "none"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    plots = {"crypto": plot_sweeps}
    if size_sweep(rows):
        plots["sizes"] = plot_sizes
    if load_sweep(rows):
        plots["serving"] = plot_serving
    for name, plot in plots.items():
        plot(rows).savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
