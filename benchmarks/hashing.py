"""SHA-256, HMAC and Merkle roots through the public calls, beside OpenSSL on the host."""

from __future__ import annotations

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import trio

from trio_gpu import DeviceArray, GpuContext, crypto

from .harness import GIB, KIB, MIB, check, label, link_rates, rate

KEY = bytes(range(32))
LEAF = 4 * KIB


def sha256(message: Any) -> bytes:
    return hashlib.sha256(message).digest()


def root_of(nodes: list[bytes]) -> bytes:
    while len(nodes) > 1:
        pairs = zip(nodes[::2], nodes[1::2], strict=False)
        nodes = [sha256(b"\1" + a + b) for a, b in pairs] + nodes[len(nodes) & ~1 :]
    return nodes[0]


def host_merkle_root(data: bytes) -> bytes:
    return root_of([sha256(b"\0" + data[at : at + LEAF]) for at in range(0, len(data), LEAF)])


async def measure(gpu: GpuContext, report: Any, quick: bool) -> None:
    # The data repeats one random tile, a whole subtree, so that the host can work out the root of
    # any amount of it.
    size, tile_size = (256 * KIB, 64 * KIB) if quick else (4 * GIB, 64 * MIB)
    tile = np.random.default_rng(0).bytes(tile_size)
    data = await gpu.empty(size, np.uint8)
    await gpu.to_device(tile, out=data[:tile_size])
    for start in range(tile_size, size, tile_size):
        await gpu.to_device(data[:tile_size], out=data[start : start + tile_size])

    await batches(gpu, report, data)
    await merkle_roots(gpu, report, data, tile, quick)
    await one_message(gpu, report, data[: 16 * KIB if quick else MIB])
    await openssl(report, tile)


async def batches(gpu: GpuContext, report: Any, data: DeviceArray) -> None:
    async def row(
        name: str,
        call: Callable[..., Awaitable[object]],
        offsets: Any,
        target: float | None = None,
        reference: Callable[[Any], bytes] = sha256,
    ) -> None:
        count = len(offsets) - 1
        out = await gpu.zeros((count, 32), np.uint8)
        speed = await rate(int(offsets[-1]), partial(call, out=out))
        for index in np.linspace(0, count - 1, 100, dtype=int).tolist():
            message = await gpu.to_host(data[int(offsets[index]) : int(offsets[index + 1])])
            check((await gpu.to_host(out[index])).tobytes() == reference(message), name)
        report.add(f"{name}, on the device", speed, "GB/s", target, f"{count:,} messages")

    def every(width: int, total: int = data.size) -> range:
        return range(0, total + 1, width)

    chunks = partial(crypto.sha256_chunks, gpu, data, 16 * KIB)
    await row("sha256_chunks, 16 KiB chunks", chunks, every(16 * KIB), 650)
    for width, total, target in (16 * KIB, data.size, 650), (64, data.size // 16, None):
        many = partial(crypto.sha256_many, gpu, data[:total].reshape(-1, width))
        await row(f"sha256_many, {label(width)} rows", many, every(width, total), target)

    lengths = np.random.default_rng(1).integers(0, 8 * KIB + 1, data.size // (4 * KIB))
    offsets = np.concatenate([[0], lengths.cumsum()])
    offsets = offsets[offsets <= data.size]
    many = partial(crypto.sha256_many, gpu, data, offsets=offsets)
    await row("sha256_many, 0 to 8 KiB by offsets", many, offsets, 300)

    macs = partial(crypto.hmac_sha256_many, gpu, KEY, data.reshape(-1, 16 * KIB))
    mac = partial(hmac.digest, KEY, digest="sha256")
    await row("hmac_sha256_many, 16 KiB rows", macs, every(16 * KIB), 750, mac)


async def merkle_roots(
    gpu: GpuContext, report: Any, data: DeviceArray, tile: bytes, quick: bool
) -> None:
    tile_root = host_merkle_root(tile)

    async def row(home: str, source: Any, target: float | None = None, note: str = "") -> None:
        size = len(source)
        name = f"merkle_root, {label(size)}, {home}"
        speed = await rate(size, partial(crypto.merkle_root, gpu, source))
        if size < len(tile):
            expected = host_merkle_root(tile[:size])
        else:
            expected = root_of([tile_root] * (size // len(tile)))
        check(await crypto.merkle_root(gpu, source) == expected, name)
        report.add(name, speed, "GB/s", target, note)

    await row("on the device", data, 550)

    largest = data.size // 4
    pinned = await gpu.pinned_empty(largest, np.uint8)
    await gpu.to_host(data[:largest], out=pinned)
    ordinary = tile * (largest // len(tile))
    up = (await link_rates(gpu, quick)).up
    await row("pinned", pinned, 0.8 * up, f"the link carries {up:.1f} GB/s up")
    await row("ordinary", ordinary, 10)

    for size in [16 * KIB] if quick else [64 * KIB, MIB, 16 * MIB, 256 * MIB]:
        await row("on the device", data[:size])
        await row("pinned", pinned[:size])
        await row("ordinary", ordinary[:size])


async def one_message(gpu: GpuContext, report: Any, message: DeviceArray) -> None:
    speed = await rate(message.size, partial(crypto.sha256, gpu, message), 3)
    check(await crypto.sha256(gpu, message) == sha256(await gpu.to_host(message)), "sha256")
    report.add(f"sha256, one message of {label(message.size)}, on the device", speed, "GB/s")


async def openssl(report: Any, tile: bytes) -> None:
    """Long messages, hashed without the GIL: OpenSSL at its best."""
    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:

        def hash_on(threads: int) -> None:
            list(pool.map(sha256, [tile] * threads))

        for name, threads in ("one core", 1), ("all cores", cores):
            speed = await rate(
                len(tile) * threads, partial(trio.to_thread.run_sync, hash_on, threads), 3
            )
            report.add(f"OpenSSL SHA-256, {name}", speed, "GB/s", note=f"{threads} of {cores}")
