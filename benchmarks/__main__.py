"""Measure trio_gpu beside its peers, checking every result."""

import argparse
import importlib
import sys
import time
import traceback
import warnings

import trio

import trio_gpu

from .harness import Report

GROUPS = (
    "sizes",
    "small_jobs",
    "latency",
    "load",
    "integration",
    "other_kernels",
    "from_asyncio",
    "overload",
    "decoding",
    "serving",
    "replicas",
    "replica_faults",
    "ciphers",
    "hashing",
    "blake3_hashing",
    "small_crypto",
    "files",
    "startup",
)


async def measure(name: str, device: str | None, report: Report, quick: bool) -> None:
    async with trio_gpu.open_gpu_executor(device) as gpu:
        report.begin(name, gpu.device.name)
        module = importlib.import_module(f"{__package__}.{name}")
        await module.measure(gpu, report, quick or gpu.device.kind == "cpu")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--device")
    parser.add_argument("--json", metavar="FILE", help="save the figures")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as on the CPU device")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()}: choose from {', '.join(GROUPS)}")
    warnings.filterwarnings("ignore", ".*Grid size")  # numba's, about the peers' small launches
    report, failed, took = Report(), [], {}
    for name in options.groups or GROUPS:
        start = time.perf_counter()
        try:
            trio.run(measure, name, options.device, report, options.quick)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        took[name] = time.perf_counter() - start
        print(f"  {name} took {took[name]:.1f} s", flush=True)
        if options.json:
            report.save(options.json)
    print("\nSeconds:", ", ".join(f"{name} {seconds:.1f}" for name, seconds in took.items()))
    if report.missed:
        print("Outside their bounds for an H100:", *report.missed, sep="\n")
    if failed:
        print("Failed:", ", ".join(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
