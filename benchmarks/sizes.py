"""An array up, one kernel, and an array down: over sizes and numbers of tasks, beside PyTorch.

Every job squares a source into a target, both in ordinary memory. A job in place uses its target
for both. All the ways go round the same arrays, so that none has the host's caches to itself.
"""

import itertools
import time
from functools import cache, partial

import numpy as np

from .harness import KIB, MIB, check, label, peer, take_turns, together
from .kernels import square, square_into

#: They are closest where the copying passes from the loop's thread to others.
SIZES = [n * KIB for n in (4, 16, 64, 128, 256, 384, 588)] + [n * MIB for n in (2, 6, 24)]
IN_PLACE, IN_AND_OUT, THREE_CALLS = "run in place", "run with an input and an output", "three calls"
CROWDS = {"1 task": 1, "16 tasks": 16, "256 tasks": 256}
BLOCKING, BLOCKING_IN_PLACE = "PyTorch, blocking", "PyTorch, blocking, in place"
PIPELINED = "PyTorch, pinned and pipelined"
#: Each kind of job, and the blocking peer that does the same.
KINDS = {IN_PLACE: BLOCKING_IN_PLACE, IN_AND_OUT: BLOCKING, THREE_CALLS: BLOCKING}
#: Each task needs a target of its own. Where they would take more than this, there are fewer tasks.
MOST_TARGET_BYTES = 1536 * MIB
#: A way goes round at least so many arrays, and does at least so many jobs in a turn.
FEWEST = 16
#: So many of the results of a way's first turn are compared in full.
CHECKED_IN_FULL = 4
#: Our way, its peer, the least that their ratio should be, and the sizes at which that holds.
TARGETS = [
    (f"{IN_PLACE}, 1 task", BLOCKING_IN_PLACE, 1, (588 * KIB, 6 * MIB)),
    (f"{IN_PLACE}, 16 tasks", BLOCKING_IN_PLACE, 2.5, (588 * KIB, 6 * MIB)),
    (f"{IN_AND_OUT}, 16 tasks", BLOCKING, 1.5, (64 * KIB, 24 * MIB)),
    (f"{THREE_CALLS}, 16 tasks", PIPELINED, 1, (64 * KIB, 24 * MIB)),
]


class Turn:
    """Deals out jobs until its time is up, so that the group takes about as long on any host.

    A target ends in 3 before its job, and must end in 9 afterwards.
    """

    def __init__(self, pairs, seconds):
        self._pairs, self._jobs = pairs, 0
        self._start = time.perf_counter()
        self._end = self._start + seconds

    def jobs(self, task=0, tasks=1):
        """Each of a task's pairs is used at least once."""
        own = self._pairs[task::tasks]
        for done, (source, target) in enumerate(itertools.cycle(own)):
            if done >= len(own) and time.perf_counter() >= self._end:
                return
            target[-1] = 3
            yield source, target

    def finished(self, target):
        check(target[-1] == 9, "the end of an array")
        self._jobs += 1

    def rate(self):
        return self._jobs / (time.perf_counter() - self._start)


def our_jobs(gpu):
    def in_place(_, target):
        return gpu.run(square, target, threads=target.size)

    def in_and_out(source, target):
        return gpu.run(square_into, source, target, threads=source.size)

    async def three_calls(source, target):
        x = await gpu.to_device(source)
        await gpu.launch(square, x, threads=source.size)
        await gpu.to_host(x, out=target)

    return {IN_PLACE: in_place, IN_AND_OUT: in_and_out, THREE_CALLS: three_calls}


async def in_tasks(job, tasks, pairs, seconds):
    begin = cache(partial(Turn, pairs, seconds))  # the clock starts at the first task's first step

    async def task(number):
        turn = begin()
        for source, target in turn.jobs(number, tasks):
            await job(source, target)
            turn.finished(target)

    await together(task, tasks)
    return begin().rate()


def torch_ways(torch, length):
    slots = [
        (
            torch.cuda.Stream(),
            torch.empty(length, pin_memory=True),
            torch.empty(length, device="cuda"),
        )
        for _ in range(4)
    ]

    async def pipelined(pairs, seconds):
        turn, running = Turn(pairs, seconds), []

        def finish_oldest():
            stream, pinned, target = running.pop(0)
            stream.synchronize()
            torch.from_numpy(target).copy_(pinned)
            turn.finished(target)

        for (source, target), (stream, pinned, x) in zip(turn.jobs(), itertools.cycle(slots)):
            if len(running) == len(slots):
                finish_oldest()
            pinned.copy_(torch.from_numpy(source))
            with torch.cuda.stream(stream):
                x.copy_(pinned, non_blocking=True)
                x.mul_(x)
                pinned.copy_(x, non_blocking=True)
            running.append((stream, pinned, target))
        while running:
            finish_oldest()
        return turn.rate()

    async def blocking(in_place, pairs, seconds):
        turn = Turn(pairs, seconds)
        for source, target in turn.jobs():
            x = torch.from_numpy(target if in_place else source).cuda()
            torch.from_numpy(target).copy_(x * x)
            turn.finished(target)
        return turn.rate()

    # PyTorch's copying threads spin for a while after the first, so a way of one thread is next.
    return {
        PIPELINED: pipelined,
        BLOCKING: partial(blocking, False),
        BLOCKING_IN_PLACE: partial(blocking, True),
    }


def make_pairs(length, count):
    """Tasks may share a source, since it is only read."""
    ramp = np.linspace(2, 3, length, dtype=np.float32)
    sources = [ramp + np.float32(number) for number in range(FEWEST)]
    for source in sources:
        source[-1] = 3
    return [(source, source.copy()) for source in itertools.islice(itertools.cycle(sources), count)]


async def check_in_full(name, way, pairs):
    """With no time to spare, a turn does one job for each pair. This also warms the way up."""
    some = [pairs[place] for place in np.linspace(0, len(pairs) - 1, CHECKED_IN_FULL, dtype=int)]
    for source, target in some:
        target[:] = source
    await way(pairs, 0)
    for source, target in some:
        check(np.array_equal(target, source * source), f"{label(source.nbytes)}, {name}")


async def at_one_size(gpu, report, torch, size, quick):
    length, most = size // 4, min(max(CROWDS.values()), MOST_TARGET_BYTES // size)
    pairs, notes = make_pairs(length, most), {}
    peers = torch_ways(torch, length) if torch else {}
    ways = {name: (way, pairs[:FEWEST]) for name, way in peers.items()}
    for (kind, job), (crowd, wanted) in itertools.product(our_jobs(gpu).items(), CROWDS.items()):
        name, tasks = f"{kind}, {crowd}", min(wanted, most)
        ways[name] = partial(in_tasks, job, tasks), pairs[: max(tasks, FEWEST)]
        if tasks < wanted:
            notes[name] = f"{tasks} tasks"
    for name, (way, used) in ways.items():
        await check_in_full(name, way, used)
    # A turn of the largest arrays is several times as long as the others, and varies less.
    seconds, turns = (0, 1) if quick else (0.02, 5 if size <= 2 * MIB else 3)
    timed = {name: partial(way, used, seconds) for name, (way, used) in ways.items()}
    return {
        name: report.add(f"{label(size)}, {name}", rate, "jobs/s", note=notes.get(name, ""))
        for name, rate in (await take_turns(timed, turns, warm_up=False)).items()
    }


def report_ratios(report, rates):
    for ours, theirs, least, (first, last) in TARGETS:
        for size, found in rates.items():
            if theirs in found and first <= size <= last:
                name = f"{label(size)}, {ours} / {theirs}"
                report.add(name, found[ours] / found[theirs], "x", least)


def report_cliffs(report, rates):
    """A larger job should move no fewer bytes in a second, and a smaller one take no longer.

    A step that breaks either rule scores below 1. The second finds a size that is on a slow path
    which the next size has left.
    """
    for kind, crowd in itertools.product(KINDS, CROWDS):
        way, steps = f"{kind}, {crowd}", []
        for small, large in itertools.pairwise(rates):
            slowing = rates[small][way] / rates[large][way]
            steps.append((min(slowing, large / small / slowing), small, large))
        score, small, large = min(steps)
        note = f"from {label(small)} to {label(large)}"
        report.add(f"{way}, the worst step", score, "x", 0.75, note)


async def measure(gpu, report, quick):
    torch, sizes = peer(gpu, report, "torch"), (4 * KIB, 384 * KIB) if quick else SIZES
    rates = {size: await at_one_size(gpu, report, torch, size, quick) for size in sizes}
    report_cliffs(report, rates)
    report_ratios(report, rates)
