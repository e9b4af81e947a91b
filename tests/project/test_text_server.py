"""examples/text_server.py, through HTTP on loopback.

Most tests use a small model with random weights. One downloads the real model, and is skipped if
`HF_HUB_OFFLINE` is set.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.common import HANG, environment
from support.fork_server import MODELS
from support.portals import run_in, settle, until

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
httpx = pytest.importorskip("httpx")
uvicorn = pytest.importorskip("uvicorn")
example = pytest.importorskip("examples.text_server")

PROMPTS = ["a", "Once upon a time", "The capital of Japan (日本) is", "def main():\n", "x " * 90]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A GPT-2 whose tokens are bytes, so that most characters take several."""
    path = str(tmp_path_factory.mktemp("model"))
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(path)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 256, "eos_token_id": 256}
    # With the default range, attention matters so little that a wrong mask could go unseen.
    config = transformers.GPT2Config(vocab_size=257, initializer_range=0.4, **shape)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def few_slots(gpu_device, monkeypatch):
    monkeypatch.setenv("TRIO_GPU_DEVICE", gpu_device)
    monkeypatch.setattr(example, "SLOTS", 3)


@pytest.fixture
def small_model(folder, monkeypatch):
    monkeypatch.setattr(example, "MODEL", folder)


def greedy(requests):
    """The model's own answers: on the host, one at a time, and with nothing of ours."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)
    texts = []
    for prompt, count in requests:
        inputs = tokenizer(prompt, return_tensors="pt")
        (tokens,) = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        new = tokens[inputs.input_ids.shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return texts


def client_options(listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return {"base_url": url, "trust_env": False, "timeout": HANG}


@contextlib.asynccontextmanager
async def open_client():
    server = uvicorn.Server(uvicorn.Config(example.app, lifespan="on", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(**client_options(listener)) as client:
                assert (await client.get("/healthz")).status_code == 200
                yield client
        finally:
            server.should_exit = True
            await serving


async def ask(client, prompt, count):
    response = await client.post("/generate", json={"prompt": prompt, "max_tokens": count})
    return response.raise_for_status().text


async def ask_all(requests):
    async with open_client() as client:
        texts = await asyncio.gather(*[ask(client, *request) for request in requests])
        return texts, example.app.state.batcher.statistics()


def test_more_clients_than_slots_get_the_models_own_text(small_model):
    requests = [(prompt, count) for count in (60, 1, 25) for prompt in PROMPTS]
    texts, statistics = run_in("uvloop", ask_all(requests))
    assert texts == greedy(requests)
    assert len(set(texts)) > 10
    assert statistics.answered > 1.5 * statistics.batches


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads the model")
@pytest.mark.slow
def test_the_real_model_by_name():
    assert example.MODEL == "distilbert/distilgpt2"
    requests = [(prompt, 12) for prompt in PROMPTS]
    expected = greedy(requests)
    assert run_in("asyncio", ask_all(requests))[0] == expected


def test_a_bad_request_is_refused_and_the_next_is_served(small_model):
    bad = {
        "empty": {"prompt": ""},
        "too long": {"prompt": "x" * 449},
        "characters long": {"prompt": "x" * 100_000},
        "max_tokens": {"prompt": "x", "max_tokens": 0},
        "prompt": {"text": "x"},
    }

    async def main():
        async with open_client() as client:
            for problem, body in bad.items():
                response = await client.post("/generate", json=body)
                assert (response.status_code, problem in response.text) == (422, True)
            headers = {"content-type": "application/json"}
            for content in r'{"prompt": ["\ud83d"]}', '{"prompt": "a", "max_tokens": NaN}':
                response = await client.post("/generate", content=content, headers=headers)
                assert (response.status_code, "Input should be" in response.text) == (422, True)
            halved = await client.post(
                "/generate", content=r'{"prompt": "\ud83d"}', headers=headers
            )
            return [halved.text, await ask(client, "x" * 448, 64)]

    assert run_in("asyncio", main()) == greedy([("?", 64), ("x" * 448, 64)])


def test_text_streams_and_a_client_that_hangs_up_frees_its_slot_after_the_step(
    small_model, monkeypatch
):
    decode, reached, gate = example.Decoder.__call__, threading.Event(), threading.Event()

    def gated(decoder, steps):
        if steps[0].start == 20:
            reached.set()
            assert gate.wait(HANG)
        return decode(decoder, steps)

    async def main():
        async with open_client() as client:
            state = example.app.state
            async with client.stream("POST", "/generate", json={"prompt": "a"}) as response:
                pieces = response.aiter_text()
                start = await anext(pieces)
                await until(reached.is_set)
                await pieces.aclose()
            try:
                await settle()
                assert state.free_slots.qsize() == 2
            finally:
                gate.set()
            await until(lambda: state.free_slots.qsize() == 3)
            assert state.batcher.statistics().abandoned == 1
            return start, await asyncio.gather(*[ask(client, "a", 30) for _ in range(3)])

    monkeypatch.setattr(example.Decoder, "__call__", gated)
    start, texts = run_in("asyncio", main())
    assert texts == greedy([("a", 30)]) * 3
    assert start
    assert texts[0].startswith(start)


BREAKABLE = """
import contextlib

from examples.text_server import app, health, torch
from trio_gpu.testing import inject_fault

@app.post("/break")
async def break_the_device():
    gpu = app.state.gpu
    if gpu.device.kind == "cpu":
        inject_fault(gpu)
    else:
        one = torch.ones(1, dtype=torch.long, device=str(gpu.device))
        with contextlib.suppress(Exception):
            await gpu.run_sync(lambda: one[one].tolist())
    return await health()
"""


@pytest.mark.quick_starts(*MODELS)
def test_after_a_fault_the_health_check_fails_and_the_process_ends(folder, tmp_path):
    (tmp_path / "breakable.py").write_text(BREAKABLE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options, fd = client_options(listener), listener.fileno()
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "uvicorn",
                f"--app-dir={tmp_path}",
                f"--fd={fd}",
                "breakable:app",
            ],
            cwd=Path(__file__).parents[2],
            env=environment(TEXT_SERVER_MODEL=folder),
            pass_fds=[fd],
            stderr=subprocess.PIPE,
            text=True,
        )
    with server, httpx.Client(**options | {"timeout": 200}) as client:
        try:
            assert client.get("/healthz").status_code == 200
            assert client.post("/break").status_code == 503
            assert "BrokenGpuError" in server.communicate(timeout=HANG)[1]
        finally:
            server.kill()
    assert server.returncode == -signal.SIGTERM
