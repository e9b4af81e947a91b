"""A sentence-embedding server, which outlives device faults and keeps answering under overload.

    python examples/embedding_server.py    # or: uvicorn --app-dir examples embedding_server:app
    curl -d '{"text": "A man is eating food."}' http://127.0.0.1:8000/embed

Needs PyTorch, transformers, FastAPI, uvicorn and prometheus_client. The first run downloads the
model. docs/serving.md has the routes and the options.
"""

import argparse
import asyncio
import base64
import contextlib
import gc
import logging
import math
import os
import resource
from typing import Annotated, Literal

import numpy as np
import prometheus_client as prometheus
import pydantic
import pydantic_core
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.requests import ClientDisconnect
from transformers import AutoConfig, AutoTokenizer, BertModel

import trio_gpu

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: The most tokens in a text, which is the limit on the model's card.
LONGEST = 256

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default=MODEL, help="a BERT for mean pooling: a name, or a folder")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--deadline", type=float, default=1.0, help="seconds for each request")
parser.add_argument("--max-tokens", type=int, default=4096, help="in a pass of the model")
parser.add_argument("--max-pending", type=int, default=1024, help="texts that may wait")
parser.add_argument("--per-device", type=int, default=1, help="replicas on each GPU")
options = parser.parse_args([])


def load(device, name, max_tokens):
    """Runs in each replica. Its function gives each text's embedding, and its count of tokens."""
    config = AutoConfig.from_pretrained(name)
    if config.model_type != "bert" or config.max_position_embeddings < LONGEST:
        raise ValueError(f"{name} is not a BERT model for {LONGEST} tokens or more")
    model = BertModel.from_pretrained(name, dtype=torch.float32).to(str(device))
    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()

    @torch.inference_mode()
    def run_model(rows):
        padded = np.array([row + [-1] * (len(rows[0]) - len(row)) for row in rows])
        ids = torch.from_numpy(padded).to(model.device)
        hidden = model(ids.clamp(min=0), attention_mask=ids >= 0).last_hidden_state
        # The embedding is the normalised mean of the tokens, and so their normalised sum.
        return torch.nn.functional.normalize((hidden * (ids >= 0)[..., None]).sum(1)).cpu().numpy()

    def embed(texts):
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        results = [ValueError(f"a text has {len(r)} tokens: send at most {LONGEST}") for r in rows]
        # Texts of like length run together, so that a long one does not pad all the others.
        left = [place for place, row in enumerate(rows) if len(row) <= LONGEST]
        left.sort(key=lambda place: -len(rows[place]))
        while left:
            count = max(max_tokens // len(rows[left[0]]), 1)
            places, left = left[:count], left[count:]
            for place, vector in zip(places, run_model([rows[p] for p in places]), strict=True):
                results[place] = vector.tobytes(), len(rows[place])
        return results

    embed(["Load the kernels before the first request.", "And those for padding."])
    return embed


registry = prometheus.CollectorRegistry()
queued = prometheus.Histogram("batch_queued_seconds", "Its oldest text's wait.", registry=registry)
running = prometheus.Histogram("batch_run_seconds", "Its call of a replica.", registry=registry)


def on_batch(report):
    queued.observe(report.queued_seconds)
    running.observe(report.run_seconds)


class Statistics:
    def collect(self):
        for owner in "batcher", "replicas":
            for name, value in vars(getattr(app.state, owner).statistics()).items():
                is_level = name in ("pending", "running", "ready", "starting", "waiting")
                family = GaugeMetricFamily if is_level else CounterMetricFamily
                yield family(f"{owner}_{name}", f"{owner}.statistics().{name}", value)


registry.register(Statistics())


@contextlib.asynccontextmanager
async def lifespan(app):
    async def run_batch(texts):
        # A replica that is stuck is killed and replaced `kill_after` seconds after this timeout.
        async with asyncio.timeout(options.deadline + 5):
            return await app.state.replicas.call(texts)

    # Each connection takes a file descriptor, and the usual limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    # Collections would search PyTorch's objects, and those of each request many times over.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        async with (
            trio_gpu.open_replicas(
                load, options.model, options.max_tokens, per_device=options.per_device, kill_after=5
            ) as app.state.replicas,
            trio_gpu.open_batcher(
                run_batch,
                max_size=options.max_tokens,
                weight=lambda text: 2 + len(text) / 4,  # about its count of tokens
                max_pending=options.max_pending,
                concurrency=app.state.replicas.capacity,
                split_on_error=True,
                on_batch=on_batch,
            ) as app.state.batcher,
        ):
            yield
    except Exception:
        logging.exception("cannot serve")
        os._exit(1)  # no replica can start, and uvicorn would go on listening
    gc.unfreeze()


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.state.refusing = 0

Text = Annotated[
    str, pydantic.StringConstraints(strip_whitespace=True, min_length=1, max_length=16 << 10)
]


class Question(pydantic.BaseModel):
    text: Text


class OpenAIQuestion(pydantic.BaseModel, extra="forbid"):
    input: Annotated[
        list[Text],
        pydantic.Field(min_length=1, fail_fast=True),
        pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    model: str | None = None
    user: str | None = None


def json_response(body, status=200, headers=None):
    return Response(pydantic_core.to_json(body), status, headers, "application/json")


@app.exception_handler(HTTPException)
async def explain(request, error):
    """In FastAPI's form, and in OpenAI's."""
    body = {"detail": error.detail, "error": {"message": error.detail}}
    return json_response(body, error.status_code, error.headers)


async def read(request, schema, most_bytes):
    """The question and its deadline. FastAPI would read a body of any size, for any time."""
    body, deadline = bytearray(), asyncio.get_running_loop().time() + options.deadline
    try:
        async with asyncio.timeout_at(deadline):
            async for piece in request.stream():
                body += piece
                if len(body) > most_bytes:
                    raise HTTPException(413, f"send a body of at most {most_bytes} bytes")
        return schema.model_validate_json(body), deadline
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {options.deadline} s") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise HTTPException(400, f"{where}: {first['msg']}") from None


async def by_deadline(answer, deadline):
    """Await the answer. Whatever keeps it from coming is raised as an HTTP error."""
    try:
        async with asyncio.timeout_at(deadline):
            return await answer
    except trio_gpu.OverloadedError:
        problem = "too many texts are waiting"
    except TimeoutError:
        problem = f"no answer within {options.deadline} s"
    except ValueError as error:
        raise HTTPException(413, str(error)) from None
    except RuntimeError:
        logging.exception("the model failed on a text")
        raise HTTPException(500, "the model failed on this text") from None
    # Thousands of clients that try again at once would take all of the loop's time. So refusals
    # beyond 250 a second are held back, for up to 10 s.
    delay = min(app.state.refusing / 250, 10)
    app.state.refusing += 1
    try:
        await asyncio.sleep(delay)
    finally:
        app.state.refusing -= 1
    raise HTTPException(503, f"overloaded: {problem}", {"Retry-After": "1"})


async def submit_all(texts):
    tasks = [asyncio.create_task(app.state.batcher.submit(text)) for text in texts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@app.post("/embed")
async def embed(request: Request):
    question, deadline = await read(request, Question, 16 << 10)
    vector, _ = await by_deadline(app.state.batcher.submit(question.text), deadline)
    return json_response({"embedding": memoryview(vector).cast("f").tolist()})


@app.post("/v1/embeddings")
async def embed_as_openai(request: Request):
    question, deadline = await read(request, OpenAIQuestion, 1 << 20)
    if len(question.input) > options.max_pending:
        raise HTTPException(413, f"send at most {options.max_pending} texts at once")
    vectors, counts = zip(*await by_deadline(submit_all(question.input), deadline), strict=True)
    as_text = question.encoding_format == "base64"
    values = [base64.b64encode(v) if as_text else memoryview(v).cast("f").tolist() for v in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(values)]
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    return json_response({"object": "list", "data": data, "model": options.model, "usage": usage})


@app.get("/healthz")
async def health():
    statistics = app.state.replicas.statistics()
    return json_response(statistics, 200 if statistics.ready else 503)


@app.get("/metrics")
async def metrics():
    return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)


def main(arguments=None):
    parser.parse_args(arguments, options)
    for name in "deadline", "max_tokens", "max_pending", "per_device":
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number above 0")
    if not 0 <= options.port < 1 << 16:
        parser.error("--port must be from 0 to 65535")
    # Without the timeout, a client that has stopped reading would keep the process from exiting.
    patience = math.ceil(options.deadline) + 1
    host, port = options.host, options.port
    uvicorn.run(app, host=host, port=port, access_log=False, timeout_graceful_shutdown=patience)


if __name__ == "__main__":
    main()
