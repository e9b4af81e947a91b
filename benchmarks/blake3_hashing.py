"""BLAKE3 through the public calls, beside the `blake3` package on the host."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from blake3 import blake3

from trio_gpu import DeviceArray, GpuContext, crypto

from .harness import GIB, KIB, MIB, Report, check, label, link_rates, peer, rate

KEY = bytes(range(32))
CORES = len(os.sched_getaffinity(0))


def digest(message: Any, key: bytes | None = None, threads: int = 1) -> bytes:
    return blake3(message, key=key, max_threads=threads).digest()


async def measure(gpu: GpuContext, report: Report, quick: bool) -> None:
    # The random tile has an odd size, so that no two chunks of the data are alike.
    size, tile_size = (512 * KIB, 64 * KIB + 1) if quick else (4 * GIB, 64 * MIB + 1)
    host = np.resize(np.random.default_rng(0).integers(0, 256, tile_size, np.uint8), size)
    data = await gpu.to_device(host)
    await one_message(gpu, report, data, host, quick)
    await a_model(gpu, report, data, host)
    await batches(gpu, report, data, host)


async def one_message(
    gpu: GpuContext, report: Report, data: DeviceArray, host: Any, quick: bool
) -> None:
    async def row(
        home: str, source: Any, same: Any, target: float | None = None, key: bytes | None = None
    ) -> None:
        name, call = (
            f"blake3, {label(same.size)}, {home}",
            partial(crypto.blake3, gpu, source, key=key),
        )
        speed = await rate(same.size, call, 9)
        check(await call() == digest(same, key, CORES), name)
        report.add(name, speed, "GB/s", target)

    await row("on the device", data, host, 1500)
    await row("on the device, keyed", data, host, key=KEY)
    half = data.size // 2
    await row("on the device, at an odd address", data[1 : half + 1], host[1 : half + 1])

    largest = data.size // 4
    pinned = await gpu.pinned_empty(largest, np.uint8)
    await gpu.to_host(data[:largest], out=pinned)
    report.add("the link, up", (await link_rates(gpu, quick)).up, "GB/s")
    # The package starts its threads with each hasher, so one hasher is kept for all the runs.
    hashers = {"one core": blake3(), "all cores": blake3(max_threads=CORES)}
    for size in [largest] if quick else [64 * KIB, MIB, 16 * MIB, 256 * MIB, largest]:
        for home, source in ("on the device", data), ("pinned", pinned), ("ordinary", host):
            await row(home, source[:size], host[:size])
        for cores, hasher in hashers.items():
            speed = await rate(size, partial(rehash, hasher, host[:size]))
            report.add(f"the blake3 package, {label(size)}, {cores}", speed, "GB/s")


async def rehash(hasher: Any, message: Any) -> bytes:
    """On the loop's own thread, since handing a short message to another would take longer."""
    hasher.reset()
    return hasher.update(message).digest()


def tensor_sizes(total: int) -> list[int]:
    """264 sizes like a language model's: an embedding, norms, and matrices of three sizes.

    For a total of 2 GiB they run from 3 KiB to 200 MiB.
    """
    sizes = [200 * MIB, *[3 * KIB] * 66, *[2 * MIB] * 66, *[6 * MIB] * 66, *[18 * MIB] * 64]
    sizes.append(2 * GIB - sum(sizes))
    return np.random.default_rng(2).permutation([n * total // (2 * GIB) for n in sizes]).tolist()


async def a_model(gpu: GpuContext, report: Report, data: DeviceArray, host: Any) -> None:
    sizes = tensor_sizes(data.size // 2)
    ends = np.cumsum(sizes).tolist()
    spans = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    on_host, name = [host[span] for span in spans], f"{len(sizes)} arrays"
    with ThreadPoolExecutor(CORES) as pool:
        expected = b"".join(pool.map(digest, on_host))

    async def row(kind: str, arrays: Sequence[Any], target: float | None = None) -> None:
        call = partial(crypto.blake3_many, gpu, arrays)
        speed = await rate(ends[-1], call, 9)
        check((await call()).tobytes() == expected, kind)
        note = f"{label(max(min(sizes), 1))} to {label(max(sizes))}"
        report.add(f"blake3_many, {name}, {kind}", speed, "GB/s", target, note)

    arrays = [await gpu.to_device(data[span]) for span in spans]
    await row("on the device", arrays, 700)
    await row("ordinary", on_host, 20)
    if torch := peer(gpu, report, "torch"):
        tensors = await gpu.run_sync(lambda: [torch.from_numpy(a).cuda() for a in on_host])
        await row("PyTorch's on the device", tensors, 700)

    for cores, hasher in ("one core", blake3()), ("all cores", blake3(max_threads=CORES)):

        async def each(hasher: Any = hasher) -> None:
            for array in on_host:
                await rehash(hasher, array)

        report.add(f"the blake3 package, {name}, {cores}", await rate(ends[-1], each, 3), "GB/s")


async def batches(gpu: GpuContext, report: Report, data: DeviceArray, host: Any) -> None:
    async def row(name: str, messages: DeviceArray, bounds: Any, **options: Any) -> None:
        count = len(bounds) - 1
        out = await gpu.zeros((count, 32), np.uint8)
        call = partial(crypto.blake3_many, gpu, messages, out=out, **options)
        speed = await rate(int(bounds[-1]), call)
        for index in np.linspace(0, count - 1, 100, dtype=int).tolist():
            expected = digest(host[bounds[index] : bounds[index + 1]])
            check((await gpu.to_host(out[index])).tobytes() == expected, name)
        report.add(f"blake3_many, {name}, on the device", speed, "GB/s", note=f"{count:,} messages")

    for width, total in (16 * KIB, data.size), (KIB, data.size), (64, data.size // 16):
        rows = data[:total].reshape(-1, width)
        await row(f"{label(width)} rows", rows, range(0, total + 1, width))

    lengths = np.random.default_rng(1).integers(0, 8 * KIB + 1, data.size // (4 * KIB))
    offsets = np.concatenate([[0], lengths.cumsum()])
    offsets = offsets[offsets <= data.size]
    await row("0 to 8 KiB by offsets", data, offsets, offsets=offsets)
