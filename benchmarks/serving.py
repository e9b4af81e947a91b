"""The embedding server beside LitServe and mosec, as the number of connections rises."""

import collections
import contextlib
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import http_load
from .harness import check, peer

NEEDS = ("torch", "transformers", "fastapi", "uvicorn", "prometheus_client")
OURS, PEERS = "trio_gpu", ("LitServe", "mosec")
#: The least and the most tokens in a text.
LENGTHS = 8, 56
#: Nothing is fetched, and nothing is reported to anyone.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}
#: The seconds that a server may take to start.
PATIENCE = 240


class Plan(NamedTuple):
    #: The ratios are of the last two.
    connections: tuple[int, ...]
    client_processes: int
    warm_up: float
    seconds: float
    #: Options for our server.
    options: tuple[str, ...] = ()


FULL, QUICK = Plan((30, 300, 3000), 6, 1, 2), Plan((4, 40), 1, 0.1, 1, ("--deadline=60",))


class Server(NamedTuple):
    process: subprocess.Popen
    port: int


@contextlib.contextmanager
def start(name, folder, device, plan, scratch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if name == OURS:
        command = "examples.embedding_server", f"--model={folder}", f"--port={port}", *plan.options
    else:
        command = "benchmarks.server_peers", name.lower(), folder, device, str(port)
    settings = {"TRIO_GPU_DEVICE": device, "TMPDIR": scratch, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # On a CPU that is shared with the clients, PyTorch's threads would only wait for each other.
    settings["OMP_NUM_THREADS"] = "1"
    with subprocess.Popen(
        [sys.executable, "-m", *command],
        cwd=Path(__file__).parents[1],
        env=os.environ | OFFLINE | settings,
        process_group=0,
    ) as process:
        try:
            yield Server(process, port)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_an_answer(server):
    deadline = time.monotonic() + PATIENCE
    while server.process.poll() is None and time.monotonic() < deadline:
        connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        with contextlib.suppress(ConnectionError), contextlib.closing(connection):
            headers = {"content-type": "application/json"}
            connection.request("POST", "/embed", b'{"text": "w1"}', headers)
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise RuntimeError(f"{server.process.args} did not start")


def compare(report, names, folder, device, plan):
    from . import minilm

    # The servers and the clients inherit this.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    spawn, rates = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        servers = {n: stack.enter_context(start(n, folder, device, plan, scratch)) for n in names}
        pool = stack.enter_context(ProcessPoolExecutor(plan.client_processes, spawn))
        barrier = stack.enter_context(spawn.Manager()).Barrier(plan.client_processes)
        texts = minilm.texts(64, *LENGTHS)
        expected = minilm.reference(folder, texts)
        for server in servers.values():
            wait_for_an_answer(server)
        # The servers take turns, so that a change in the machine's speed falls on all of them.
        for count in plan.connections:
            for name, server in servers.items():
                load = server.port, texts, count // plan.client_processes, plan.warm_up
                jobs = [
                    pool.submit(http_load.load, *load, plan.seconds, seed, barrier)
                    for seed in range(plan.client_processes)
                ]
                label = f"{name}, {count} connections"
                results = [job.result() for job in jobs]
                rates[name, count] = report_load(report, label, results, expected, plan.seconds)
    few, many = plan.connections[-2:]
    check(rates[OURS, few], "no answer from our server")
    for name in names[1:]:
        if theirs := rates[name, few]:
            label, target = f"{OURS} / {name}, {few} connections", {"LitServe": 1.5}.get(name)
            report.add(label, rates[OURS, few] / theirs, "x", target)
    label = f"{OURS}, {many} connections / {few}"
    report.add(label, rates[OURS, many] / rates[OURS, few], "x", 0.7)


def report_load(report, label, results, expected, seconds):
    latencies, statuses = [], collections.Counter()
    for each in results:
        latencies += each.latencies
        statuses += each.statuses
        for place, embedding in each.samples:
            check(np.allclose(embedding, expected[place], atol=2e-4), f"an embedding, {label}")
    # The others are the servers' various ways to say that they are overloaded.
    check(statuses.keys() <= {200, 408, 429, 503, 504}, f"statuses {statuses}, {label}")
    refused = statuses.total() - statuses[200]
    note = f"{refused / statuses.total():.0%} refused" if refused else ""
    rate = report.add(f"{label}, answers", len(latencies) / seconds, "req/s", note=note)
    if latencies:
        report.add(f"{label}, p99", np.percentile(latencies, 99) * 1e3, "ms")
    return rate


async def measure(gpu, report, quick):
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        report.skip("the embedding server", f"needs {', '.join(missing)}")
        return
    if gpu.device.kind == "cuda" and not peer(gpu, report, "torch"):
        return
    from . import minilm

    names = [OURS]
    for name in PEERS:
        if find_spec(name.lower()):
            names.append(name)
        else:
            report.skip(name, "not installed")
    with tempfile.TemporaryDirectory() as folder:
        minilm.save(folder, tiny=quick)
        compare(report, names, folder, str(gpu.device), QUICK if quick else FULL)
