"""examples/embedding_server.py, through HTTP on loopback.

Most tests use a small model with random weights. One downloads the real model, and is skipped if
`HF_HUB_OFFLINE` is set. A server takes long to start, so the tests of overload run the app in this
process, with a gate in place of its replicas.
"""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.common import HANG, environment
from support.fork_server import MODELS, is_server
from support.portals import run_in, until

httpx = pytest.importorskip("httpx")
psutil = pytest.importorskip("psutil")
transformers = pytest.importorskip("transformers")
example = pytest.importorskip("examples.embedding_server")
minilm = pytest.importorskip("benchmarks.minilm")
metrics_parser = pytest.importorskip("prometheus_client.parser")

pytestmark = pytest.mark.quick_starts(*MODELS)

#: A replica's start imports PyTorch and transformers.
START = 240


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer knows a word that its model does not. On a GPU, that is a device fault."""
    path = str(tmp_path_factory.mktemp("model"))
    minilm.save(path, tiny=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens(["poison"])
    tokenizer.save_pretrained(path)
    return path


@contextlib.contextmanager
def run_server(device, *arguments):
    with subprocess.Popen(
        [sys.executable, *arguments, "--port=0"],
        cwd=Path(__file__).parents[2],
        env=environment(TRIO_GPU_DEVICE=device),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def connect(process):
    """Its `log` is a future of what the server writes after it has begun to listen."""
    lines = (re.search(r"http://127.0.0.1:\d+", line) for line in process.stderr)
    url = next(filter(None, lines))[0]
    with (
        httpx.Client(base_url=url, trust_env=False, timeout=START) as client,
        ThreadPoolExecutor(1) as reader,
    ):
        client.log = reader.submit(process.stderr.read)
        try:
            yield client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def server(servers, folder, gpu_device):
    """One for each device, which all the tests share."""
    stack, started = servers
    if gpu_device not in started:
        options = f"--model={folder}", f"--deadline={START}", "--max-tokens=600"
        process = stack.enter_context(run_server(gpu_device, example.__file__, *options))
        started[gpu_device] = stack.enter_context(connect(process))
        started[gpu_device].pid = process.pid
    return started[gpu_device]


def ask_all(client, texts):
    with ThreadPoolExecutor(len(texts)) as pool:
        return list(pool.map(lambda text: client.post("/embed", json={"text": text}), texts))


def assert_embeds(responses, expected):
    assert [response.status_code for response in responses] == [200] * len(expected)
    np.testing.assert_allclose(
        [each.json()["embedding"] for each in responses], expected, atol=1e-4
    )


def metrics(client):
    families = metrics_parser.text_string_to_metric_families(client.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for_health(client, status):
    deadline = time.monotonic() + START
    while (response := client.get("/healthz")).status_code != status:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return response.json()


def children_of(pid):
    return [child for child in psutil.Process(pid).children() if not is_server(child.pid)]


def kill_replicas(pid):
    """The spare goes too, so a restart has to wait for its imports."""
    for child in reversed(children_of(pid)):
        child.kill()


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads the model")
@pytest.mark.slow
def test_the_real_model_under_uvicorns_own_command(gpu_device):
    texts = ["A man is eating food.", "A man is having a meal.", "The GPU is idle."]
    texts += ["Ünïcödé, 汉字 and 🙂", "\x00", "[SEP] [PAD]", "word " * 254]
    expected = minilm.reference(example.MODEL, texts)
    command = "-m", "uvicorn", "examples.embedding_server:app", "--no-access-log"
    with run_server(gpu_device, *command) as process, connect(process) as client:
        answers = ask_all(client, texts)
        for place, text in enumerate(texts):
            while answers[place].status_code == 503:  # the default deadline, on a busy machine
                (answers[place],) = ask_all(client, [text])
        children = children_of(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.wait(HANG) == 0
        assert "Traceback" not in client.log.result(HANG)
    assert children
    assert not any(child.is_running() for child in children)
    assert_embeds(answers, expected)
    eating, meal, idle = (np.array(answer.json()["embedding"]) for answer in answers[:3])
    assert eating @ meal > 0.7 > 0.3 > eating @ idle


def test_each_request_gets_its_own_embedding(server, folder):
    texts = minilm.texts(24, 3, 256) + minilm.texts(1, 256, 256) + minilm.texts(9, 3, 9)
    assert_embeds(ask_all(server, texts), minilm.reference(folder, texts))


def test_a_pass_keeps_to_max_tokens_with_its_padding(folder, monkeypatch):
    def forward(model, ids, real=example.BertModel.forward, **options):
        shapes.append(tuple(ids.shape))
        return real(model, ids, **options)

    embed, shapes = example.load("cpu", folder, 200), []
    texts = [minilm.texts(1, n, n, n)[0] for n in (5, 256, 90, 6, 257, 100, 7)]
    with monkeypatch.context() as patch:
        patch.setattr(example.BertModel, "forward", forward)
        results = embed(texts)
    assert shapes == [(1, 256), (2, 100), (3, 7)]
    assert "257 tokens" in str(results.pop(4))
    del texts[4]
    vectors = [np.frombuffer(vector, np.float32) for vector, _ in results]
    np.testing.assert_allclose(vectors, minilm.reference(folder, texts), atol=1e-5)


def test_the_openai_client(server, folder):
    openai = pytest.importorskip("openai")
    texts = minilm.texts(40, 10, 10)
    expected = minilm.reference(folder, texts)
    url, direct = str(server.base_url.join("/v1")), openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
        create = client.embeddings.create
        # Unless it is given a format, the client asks for base64 and decodes that.
        for options in {}, {"encoding_format": "float", "user": "someone"}:
            for given, count in (texts[0], 1), (texts, 40):
                answer = create(model="any", input=given, **options)
                assert [each.index for each in answer.data] == list(range(count))
                vectors = [each.embedding for each in answer.data]
                np.testing.assert_allclose(vectors, expected[:count], atol=1e-4)
                assert (answer.model, answer.usage.prompt_tokens) == (folder, 10 * count)
        (encoded,) = create(model="any", input="w1", encoding_format="base64").data
        assert isinstance(encoded.embedding, str)
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            create(model="any", input="w1", dimensions=8)


def test_a_bad_request_spoils_no_other(server, folder):
    embed, openai = "/embed", "/v1/embeddings"
    bad = [
        (embed, b"", 400, "Invalid JSON"),
        (embed, b"\xff not JSON", 400, "Invalid JSON"),
        (embed, b"[" * 9000, 400, "Invalid JSON"),
        (embed, b'{"text": "\\ud800"}', 400, "Invalid JSON"),
        (embed, b'["w1"]', 400, "should be an object"),
        (embed, b"{}", 400, "text: Field required"),
        (embed, b'{"text": 7}', 400, "valid string"),
        (embed, b'{"text": " \\n"}', 400, "at least 1 character"),
        (embed, b'{"text": "%s"}' % (b"w1 " * 255), 413, "257 tokens"),
        (embed, b" " * 20_000, 413, "16384 bytes"),
        (embed, iter([b" " * 1000] * 20), 413, "16384 bytes"),  # so with no length declared
        (openai, b'{"input": []}', 400, "at least 1 item"),
        (openai, b'{"input": ["w1", ""]}', 400, "input.1: String should have at least 1"),
        (openai, b'{"input": [[7, 8]]}', 400, "valid string"),
        (openai, b'{"input": "%s"}' % (b"w" * 20_000), 400, "at most 16384 characters"),
        (openai, b'{"input": "w1", "encoding_format": "hex"}', 400, "'float' or 'base64'"),
        (openai, b'{"input": ["w1", "%s"]}' % (b"w1 " * 255), 413, "257 tokens"),
        (openai, b'{"input": [%s"w1"]}' % (b'"w1",' * 1024), 413, "at most 1024 texts"),
    ]
    texts = minilm.texts(len(bad), 3, 40)
    with ThreadPoolExecutor(len(bad)) as pool:
        refusals = [pool.submit(server.post, path, content=body) for path, body, *_ in bad]
        assert_embeds(ask_all(server, texts), minilm.reference(folder, texts))
    for refusal, (*_, status, words) in zip(refusals, bad, strict=True):
        assert refusal.result().status_code == status
        assert words in refusal.result().json()["detail"]
    assert server.get("/embed").status_code == 405


def test_the_metrics_count_texts_and_batches(server):
    before = metrics(server)
    server.post("/v1/embeddings", json={"input": ["w1"] * 20}).raise_for_status()
    after = metrics(server)
    rise = {name: after[name] - before[name] for name in before}
    assert rise["batcher_answered_total"] == 20
    assert 0 < rise["batch_run_seconds_count"] == rise["replicas_calls_total"] < 20
    assert (after["replicas_ready"], after["batcher_pending"]) == (1, 0)


def test_a_text_that_breaks_the_model_fails_alone(server, folder):
    texts = ["w1", "w2", "poison", "w3"]
    answers = ask_all(server, texts)
    assert answers.pop(2).status_code == 500
    del texts[2]
    assert_embeds(answers, minilm.reference(folder, texts))


def test_health_follows_the_replica_and_a_request_waits_for_the_next(server, folder):
    restarts = wait_for_health(server, 200)["restarts"]
    kill_replicas(server.pid)
    assert wait_for_health(server, 503)["ready"] == 0
    assert_embeds(ask_all(server, ["w1"]), minilm.reference(folder, ["w1"]))
    assert wait_for_health(server, 200)["restarts"] == restarts + 1


#: The server, with replicas that start at once and can be kept from starting.
FRAGILE = """
from pathlib import Path

def load(device, name, max_tokens):
    Path(name).read_bytes()
    return list

if __name__ == "__main__":
    from examples import embedding_server as example
    example.load = load
    example.main()
"""


def test_the_process_ends_when_no_replica_can_start_again(tmp_path):
    (program := tmp_path / "fragile.py").write_text(FRAGILE)
    (weights := tmp_path / "weights").touch()
    with run_server("cpu", program, f"--model={weights}") as process, connect(process) as client:
        weights.unlink()
        kill_replicas(process.pid)
        assert process.wait(START) == 1
        assert re.search("cannot serve.*FileNotFoundError", client.log.result(HANG), re.S)


def test_a_model_of_another_kind_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    with pytest.raises(ValueError, match="not a BERT model"):
        example.load("cpu", tmp_path, 4096)


@contextlib.asynccontextmanager
async def open_gated_client(monkeypatch, **options):
    """A client of the app, and the gate at which its one batch at a time waits."""
    gate = asyncio.Event()

    async def call(texts):
        await gate.wait()
        return [(bytes(4), 1)] * len(texts)

    def open_replicas(*args, **options):
        return contextlib.nullcontext(SimpleNamespace(call=call, capacity=1))

    def do_not_exit(status):
        raise  # what the lifespan handler has caught

    monkeypatch.setattr(example.trio_gpu, "open_replicas", open_replicas)
    monkeypatch.setattr(example, "os", SimpleNamespace(_exit=do_not_exit))
    monkeypatch.setattr(example, "gc", SimpleNamespace(freeze=int, unfreeze=int, set_threshold=int))
    monkeypatch.setattr(example, "resource", SimpleNamespace(**vars(example.resource)))
    monkeypatch.setattr(example.resource, "setrlimit", lambda *args: None)
    for name, value in options.items():
        monkeypatch.setattr(example.options, name, value)
    uvicorn = example.uvicorn
    server = uvicorn.Server(uvicorn.Config(example.app, lifespan="on", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            await until(lambda: server.started)
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=HANG) as client:
                yield client, gate
        finally:
            gate.set()
            server.should_exit = True
            await serving


def ask(client):
    return asyncio.create_task(client.post("/embed", json={"text": "w1"}))


def test_a_full_queue_is_a_503_and_the_server_goes_on(monkeypatch):
    async def main():
        async with open_gated_client(monkeypatch, max_pending=2, deadline=HANG) as (client, gate):
            statistics, requests = example.app.state.batcher.statistics, [ask(client)]
            await until(lambda: statistics().running)
            requests.append(ask(client))
            await until(lambda: statistics().pending)
            # One of these fits, and has to be taken off the queue again.
            refused = await client.post("/v1/embeddings", json={"input": ["w1", "w2"]})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "too many" in refused.json()["detail"]
            assert (statistics().pending, statistics().abandoned) == (1, 1)
            gate.set()
            return await asyncio.gather(*requests, ask(client))

    assert [answer.status_code for answer in run_in("uvloop", main())] == [200] * 3


def test_refusals_are_held_back_by_how_many_are_under_way(monkeypatch):
    async def overloaded():
        raise example.trio_gpu.OverloadedError

    async def sleep(seconds, real=asyncio.sleep):
        delays.append(seconds)
        await real(0)

    async def main():
        for count in 3000, 1:
            refusals = [example.by_deadline(overloaded(), None) for _ in range(count)]
            errors = await asyncio.gather(*refusals, return_exceptions=True)
            assert {error.status_code for error in errors} == {503}

    delays = []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(main())
    assert [delays[place] for place in (0, 250, 2999, 3000)] == [0, 1, 10, 0]


def test_the_deadline_covers_the_body_and_the_model(monkeypatch):
    async def main():
        async with open_gated_client(monkeypatch, deadline=0.2) as (client, gate):
            request = ask(client)
            reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
            with contextlib.closing(writer):
                writer.write(b"POST /embed HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
                assert (await reader.readline()).startswith(b"HTTP/1.1 408")
            assert (await request).status_code == 503
            assert "within 0.2 s" in (await request).json()["detail"]
            gate.set()
            example.options.deadline = HANG
            assert (await ask(client)).status_code == 200

    run_in("asyncio", main())


@pytest.mark.parametrize(
    "option",
    ["deadline=0", "deadline=nan", "max-tokens=0", "max-pending=-1", "per-device=0", "port=-1"],
)
def test_bad_options(option, capsys, monkeypatch):
    monkeypatch.setattr(example, "options", example.parser.parse_args([]))
    with pytest.raises(SystemExit):
        example.main([f"--{option}"])
    assert f"--{option.partition('=')[0]} must be" in capsys.readouterr().err
