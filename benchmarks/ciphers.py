"""AES-CTR and AES-GCM through the public calls, beside OpenSSL on the host."""

from __future__ import annotations

import os
import shutil
from functools import partial
from typing import Any

import numpy as np
import trio
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from trio_gpu import DeviceArray, GpuContext, crypto

from .harness import GIB, KIB, MIB, check, in_each_home, label, link_rates, rate

KEY, LONG_KEY = bytes(range(16)), bytes(range(32))
COUNTER, NONCE = bytes(range(100, 116)), bytes(range(12))
TAG = 16


async def fetch(gpu: GpuContext, data: Any, start: int = 0, stop: int | None = None) -> bytes:
    part = data[start:stop]
    return bytes(await gpu.to_host(part) if isinstance(part, DeviceArray) else part)


async def check_ctr(gpu: GpuContext, name: str, key: bytes, data: Any, result: Any) -> None:
    for start in np.linspace(0, len(data) // 16 - 1, 20, dtype=int).tolist():
        counter = (int.from_bytes(COUNTER) + start).to_bytes(16)
        span = 16 * start, 16 * start + 8 * KIB
        reference = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
        expected = reference.update(await fetch(gpu, data, *span))
        check(await fetch(gpu, result, *span) == expected, name)


async def openssl_tag(gpu: GpuContext, data: DeviceArray, nonce: bytes = NONCE) -> bytes:
    """The tag depends on every byte of the ciphertext, and so checks them all."""
    reference = Cipher(algorithms.AES(KEY), modes.GCM(nonce)).encryptor()
    step = min(data.size, 16 * MIB)
    staging, scrap = await gpu.pinned_empty(step, np.uint8), bytearray(step + 16)
    for start in range(0, data.size, step):
        await gpu.to_host(data[start : start + step], out=staging)
        reference.update_into(staging.data, scrap)
    reference.finalize()
    return reference.tag


async def measure(gpu: GpuContext, report: Any, quick: bool) -> None:
    data = await gpu.zeros(256 * KIB if quick else 4 * GIB, np.uint8)
    await crypto.aes_ctr(gpu, LONG_KEY, bytes(16), data, out=data)
    link = await link_rates(gpu, quick)
    await on_the_device(gpu, report, data, f"a copy runs at {link.device_copy:,.0f} GB/s")
    await batches(gpu, report, data)
    await by_size_and_home(gpu, report, data, link.both_ways, quick)
    await openssl(report, quick)


async def on_the_device(gpu: GpuContext, report: Any, data: DeviceArray, note: str) -> None:
    where = f"{label(data.size)}, on the device"
    out = await gpu.empty(data.size + TAG, np.uint8)
    for name, key, source, result, target in [
        (f"AES-128-CTR, {where}", KEY, data, out[:-TAG], 800),
        (f"AES-256-CTR, {where}", LONG_KEY, data, out[:-TAG], 560),
        (f"AES-128-CTR, {where}, unaligned", KEY, data[1:], out[3 : data.size + 2], 700),
    ]:
        speed = await rate(
            data.size, partial(crypto.aes_ctr, gpu, key, COUNTER, source, out=result)
        )
        await check_ctr(gpu, name, key, source, result)
        report.add(name, speed, "GB/s", target, note)

    cipher = crypto.AESGCM(KEY)
    speed = await rate(data.size, partial(cipher.encrypt, gpu, NONCE, data, out=out))
    check(await fetch(gpu, out, data.size) == await openssl_tag(gpu, data), "encrypt")
    report.add(f"AES-128-GCM encrypt, {where}", speed, "GB/s", 300)

    opened = await gpu.empty(data.size, np.uint8)
    speed = await rate(data.size, partial(cipher.decrypt, gpu, NONCE, out, out=opened))
    check(await crypto.merkle_root(gpu, opened) == await crypto.merkle_root(gpu, data), "decrypt")
    report.add(f"AES-128-GCM decrypt, {where}", speed, "GB/s", 300)


async def batches(gpu: GpuContext, report: Any, data: DeviceArray) -> None:
    cipher = crypto.AESGCM(KEY)
    some, most = data.size // (16 * KIB), data.size // KIB
    all_nonces = np.random.default_rng(0).integers(0, 256, (most, 12), np.uint8)
    for count, width, nonces_too, target in [
        (some, 16 * KIB, False, 100),
        (some, KIB, False, 180),
        (some, KIB, True, None),
        (most, KIB, False, None),
    ]:
        rows = data[: count * width].reshape(count, width)
        nonces = await gpu.to_device(all_nonces[:count]) if nonces_too else all_nonces[:count]
        what = f"{count:,} rows of {label(width)}, on the device" + ", nonces too" * nonces_too

        speed = await rate(rows.size, partial(cipher.encrypt_many, gpu, nonces, rows))
        sealed = await cipher.encrypt_many(gpu, nonces, rows)
        for n in np.linspace(0, count - 1, 20, dtype=int).tolist():
            tag = await openssl_tag(gpu, rows[n], all_nonces[n].tobytes())
            check(await fetch(gpu, sealed[n], width) == tag, "encrypt_many")
        report.add(f"encrypt_many, {what}", speed, "GB/s", target)

        speed = await rate(rows.size, partial(cipher.decrypt_many, gpu, nonces, sealed))
        root = await crypto.merkle_root(gpu, await cipher.decrypt_many(gpu, nonces, sealed))
        check(root == await crypto.merkle_root(gpu, rows), "decrypt_many")
        report.add(f"decrypt_many, {what}", speed, "GB/s", target)


async def by_size_and_home(
    gpu: GpuContext, report: Any, data: DeviceArray, both_ways: float, quick: bool
) -> None:
    """Each result goes to an `out` of the same kind as its data."""
    cipher = crypto.AESGCM(KEY)
    largest = data.size // 4
    homes = await in_each_home(gpu, data[:largest], largest + TAG)
    for size in [largest] if quick else [4 * KIB, 64 * KIB, MIB, 16 * MIB, largest]:
        tag = await openssl_tag(gpu, data[:size])
        repeats = 3 if size == largest else 15
        for home, (whole, room) in homes.items():
            source, out, what = whole[:size], room[:size], f"{label(size)}, {home}"
            call = partial(crypto.aes_ctr, gpu, KEY, COUNTER, source, out=out)
            speed = await rate(size, call, repeats)
            await check_ctr(gpu, what, KEY, source, out)
            target = 15 if (size, home) == (largest, "ordinary") else None
            if (size, home) == (largest, "pinned"):
                note = f"the link carries {both_ways:.1f} GB/s each way at once"
                report.add(f"AES-128-CTR, {what}", speed, "GB/s", 0.8 * both_ways, note)
            else:
                is_short = (size, home) == (MIB, "on the device")
                report.add(f"AES-128-CTR, {what}", speed, "GB/s", 15 if is_short else target)

            speed = await rate(size, partial(cipher.encrypt, gpu, NONCE, source, out=room), repeats)
            check(await fetch(gpu, room, size, size + TAG) == tag, what)
            report.add(f"AES-128-GCM encrypt, {what}", speed, "GB/s", target)


async def openssl(report: Any, quick: bool) -> None:
    """`openssl speed`, whose one message stays in each core's cache: OpenSSL at its best."""
    if quick or shutil.which("openssl") is None:
        report.skip("OpenSSL AES", "takes 4 seconds" if quick else "no openssl command")
        return
    cores = len(os.sched_getaffinity(0))
    for mode in "AES-128-CTR", "AES-128-GCM":
        for name, processes in ("one core", 1), ("all cores", cores):
            options = f"-mr -multi {processes} -elapsed -seconds 1 -bytes {256 * KIB} -evp {mode}"
            done = await trio.run_process(
                ["openssl", "speed", *options.split()], capture_stdout=True, capture_stderr=True
            )
            # The last line that starts "+F:" ends with the total, in bytes a second.
            total = [line for line in done.stdout.splitlines() if line.startswith(b"+F:")][-1]
            speed = float(total.split(b":")[-1]) / 1e9
            report.add(f"OpenSSL {mode}, {name}", speed, "GB/s", note=f"{processes} of {cores}")
