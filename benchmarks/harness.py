"""Timing, and the table that all the groups fill."""

import asyncio
import gc
import importlib
import json
import os
import platform
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import numpy as np
import trio

from trio_gpu import DeviceArray, GpuContext

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_PACKAGES = (
    *("trio", "numba", "numba-cuda", "numba-cuda-mlir", "numpy"),
    *("torch", "cupy-cuda13x", "triton", "transformers", "cryptography", "blake3"),
)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def label(size: int) -> str:
    units = (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")
    return next(f"{size // unit} {name}" for unit, name in units if size >= unit)


class Report:
    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        #: The printed lines of the figures that missed their bounds.
        self.missed: list[str] = []
        self._group = self._device = ""

    def begin(self, group: str, device: str) -> None:
        self._group, self._device = group, device
        print(f"\n{group}, on {device}", flush=True)

    def add(
        self,
        name: str,
        value: float,
        unit: str,
        target: float | None = None,
        note: str = "",
        *,
        at_most: float | None = None,
    ) -> float:
        """`target` is the least that the value should be on an H100, and `at_most` the most."""
        value, verdict = float(value), ""
        if target is not None:
            verdict = f"{'met' if value >= target else 'MISSED'}: at least {target:.4g}"
        if at_most is not None:
            verdict = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:.4g}"
        row = {"group": self._group, "name": name, "value": value, "unit": unit, "note": note}
        self.rows.append(row | {"at_least": target, "at_most": at_most})
        line = f"  {name:68} {figure(value):>9} {unit:7} {verdict} {note}".rstrip()
        print(line, flush=True)
        if verdict.startswith("MISSED"):
            self.missed.append(line)
        return value

    def skip(self, name: str, why: str) -> None:
        self.rows.append({"group": self._group, "name": name, "skipped": why})
        print(f"  {name:68} skipped: {why}", flush=True)

    def save(self, path: str) -> None:
        machine = {"device": self._device, "cores": os.cpu_count()}
        machine["python"] = platform.python_version()
        for package in _PACKAGES:
            try:
                machine[package] = version(package)
            except PackageNotFoundError:
                machine[package] = None
        with open(path, "w") as file:
            json.dump({"machine": machine, "rows": self.rows}, file, indent=1)


def peer(gpu: GpuContext, report: Report, module: str) -> Any:
    """A library to compare with, or None after saying why not."""
    if gpu.device.kind != "cuda":
        report.skip(module, "needs a GPU")
        return None
    try:
        library = importlib.import_module(module)
    except ImportError:
        report.skip(module, "not installed")
        return None
    if module == "torch" and not library.cuda.is_available():
        report.skip(module, "built without CUDA")
        return None
    return library


def check(right: object, what: str) -> None:
    if not right:
        raise AssertionError(f"wrong result: {what}")


async def seconds(async_fn: Callable[[], Awaitable[object]], repeats: int = 7) -> float:
    """The median of several runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        await async_fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


async def together(task: Callable[[int], Coroutine[Any, Any, None]], count: int) -> None:
    """Run `task(number)` in so many tasks, of whichever library the caller is a task of."""
    if trio.lowlevel.in_trio_task():
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(task, number)
    else:
        async with asyncio.TaskGroup() as group:
            for number in range(count):
                group.create_task(task(number))


async def take_turns(
    ways: Mapping[str, Callable[[], Awaitable[float]]], turns: int, *, warm_up: bool = True
) -> dict[str, float]:
    """The median of each way's figures. A change in the machine's speed falls on all the ways."""
    # A full collection of what PyTorch has imported takes as long as a turn, and would be charged
    # to whichever way happened to start it.
    gc.freeze()
    try:
        samples = [[await way() for way in ways.values()] for _ in range(warm_up + turns)]
    finally:
        gc.unfreeze()
    return dict(zip(ways, np.median(samples[warm_up:], axis=0).tolist(), strict=True))


async def rate(nbytes: int, call: Callable[[], Awaitable[object]], repeats: int = 5) -> float:
    return nbytes / await seconds(call, repeats) / 1e9


async def in_each_home(gpu: GpuContext, data: DeviceArray, room: int) -> dict[str, tuple[Any, Any]]:
    """The same bytes in each kind of memory, each with `room` bytes of that kind for a result."""
    pinned = await gpu.to_host(data, out=await gpu.pinned_empty(data.size, np.uint8))
    return {
        "on the device": (data, await gpu.empty(room, np.uint8)),
        "pinned": (pinned, await gpu.pinned_empty(room, np.uint8)),
        "ordinary": (pinned.copy(), np.empty(room, np.uint8)),
    }


def device_name(gpu: GpuContext) -> str:
    """What a child process passes to `open_gpu_executor` to get the same device."""
    return "cpu" if gpu.device.kind == "cpu" else str(gpu.device.index)


class LinkRates(NamedTuple):
    """GB/s. `both_ways` is each direction's rate while both run; `device_copy` counts bytes in."""

    up: float
    down: float
    both_ways: float
    device_copy: float


async def link_rates(gpu: GpuContext, quick: bool) -> LinkRates:
    size = 1 << 20 if quick else 512 << 20
    source, target = [await gpu.pinned_empty(size, np.uint8) for _ in range(2)]
    first, second = [await gpu.zeros(size, np.uint8) for _ in range(2)]
    source[:] = 7

    async def up(context: GpuContext = gpu) -> None:
        await context.to_device(source, out=first)
        await context.synchronize()

    async def down(context: GpuContext = gpu) -> None:
        await context.to_host(second, out=target)

    async def copy() -> None:
        for _ in range(8):
            await gpu.to_device(first, out=second)
        await gpu.synchronize()

    rates = [size / await seconds(fn, 5) / 1e9 for fn in (up, copy, down)]
    both_ways = size / await seconds(lambda: gpu.gather(up, down, overlap=True), 5) / 1e9
    check(np.array_equal(source[::4099], target[::4099]), "copies over the link")
    return LinkRates(rates[0], rates[2], both_ways, 8 * rates[1])
