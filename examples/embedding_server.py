"""A sentence-embedding server on FastAPI and uvicorn, which keeps answering under overload.

    python examples/embedding_server.py
    curl -d '{"text": "A man is eating food."}' http://127.0.0.1:8000/embed

Needs PyTorch, transformers, FastAPI and uvicorn. The first run downloads the model.
docs/serving.md explains the design.
"""

import argparse
import asyncio
import contextlib
import gc
import math
import sys
import threading
import time
from functools import partial
from typing import Annotated

import fastapi
import numpy as np
import pydantic
import torch
import transformers
import trio
import uvicorn
from fastapi import HTTPException
from starlette.requests import ClientDisconnect

import trio_gpu
from trio_gpu.aio import open_portal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: The most tokens in a text, which is the limit on the model's card.
ROW = 256
MAX_BODY = 16 << 10
#: One batch is on the device while the host answers the last and packs the next.
CONCURRENCY = 2


def load(name, device):
    """A tokenizer and a model, from the Hugging Face Hub or from a folder."""
    config = transformers.AutoConfig.from_pretrained(name)
    # Other architectures number their positions in other ways.
    if config.model_type != "bert" or config.max_position_embeddings < ROW:
        raise ValueError(f"{name} is not a BERT model for {ROW} tokens or more")
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="sdpa", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, model.to(device)


def tokenize(tokenizer, texts):
    """Unlike `encode`, `encode_batch` lets go of the GIL."""
    return [
        np.array(encoding.ids)
        if len(encoding) <= ROW
        else HTTPException(413, f"the text has {len(encoding)} tokens: send at most {ROW}")
        for encoding in tokenizer.encode_batch(texts)
    ]


def pack(texts, most_rows):
    """Lay texts end to end in rows. Each token has its id, its position, and its text's number.

    Padding each text to the longest would make a batch's time depend on that one. This way it
    depends on the count of tokens, which is what the batcher limits, and there are few shapes.
    """
    tokens, positions, end = np.zeros((most_rows * ROW, 3), np.int64), np.arange(ROW), 0
    for number, ids in enumerate(texts, 1):  # text 0 is the padding
        room = -end % ROW
        start = end if len(ids) <= room else end + room
        end = start + len(ids)
        tokens[start:end, 0] = ids
        tokens[start:end, 1] = positions[: len(ids)]
        tokens[start:end, 2] = number
    return tokens.reshape(most_rows, ROW, 3)[: math.ceil(end / ROW)]


class Turns:
    """Has the encoders' passes run on the device one after the other, with no wait on the host.

    Left to share the device, two batches end together, and it then idles while the host answers
    both and packs the next two.
    """

    def __init__(self):
        self._lock, self._latest = threading.Lock(), torch.cuda.Event()

    def take(self, queue_pass):
        with self._lock:
            self._latest.wait()
            queue_pass()
            self._latest.record()


class Encoder:
    """A blocking function from lists of token ids to embeddings, for one thread at a time."""

    def __init__(self, model, max_tokens, *, graphs, turns=None):
        # Any two rows side by side hold more than one could, or the second would not be begun.
        most_rows = 2 * math.ceil(max_tokens / ROW)
        self._model = model
        self._tokens = torch.zeros((most_rows, ROW, 3), dtype=torch.int64, device=model.device)
        self._embeddings = torch.zeros(
            (most_rows * ROW, model.config.hidden_size), device=model.device
        )
        self._passes = {rows: partial(self._forward, rows) for rows in range(most_rows, 0, -1)}
        if graphs:
            self._capture()
        if turns is not None:
            self._passes = {rows: partial(turns.take, run) for rows, run in self._passes.items()}
        self([[0, 0]])  # to warm up

    def _capture(self):
        """Make each shape's pass one CUDA graph.

        A pass is hundreds of calls from Python. They take as long as their kernels do, and after
        each one this thread has to win the GIL back from the event loop. A graph is one call.
        """
        # cuBLAS keeps a workspace for each stream, so graphs that run at once need a stream each.
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        for rows in self._passes:  # the largest is first, so that the others fit in its memory
            with torch.cuda.stream(stream):
                self._forward(rows)  # kernels cannot be loaded during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                self._forward(rows)
            self._passes[rows] = graph.replay

    @torch.inference_mode()
    def _forward(self, rows):
        ids, positions, numbers = (part.contiguous() for part in self._tokens[:rows].unbind(2))
        same_text = numbers[:, None, :, None] == numbers[:, None, None, :]
        output = self._model(ids, attention_mask=same_text, position_ids=positions)
        hidden = output.last_hidden_state.flatten(0, 1)
        # The model's embedding is the normalised mean of its tokens, and so their normalised sum.
        sums = torch.zeros_like(hidden).index_add_(0, numbers.flatten(), hidden)
        self._embeddings[: len(sums)] = torch.nn.functional.normalize(sums)

    def __call__(self, texts):
        tokens = pack(texts, len(self._tokens))
        self._tokens[: len(tokens)].copy_(torch.from_numpy(tokens))
        self._passes[len(tokens)]()
        return self._embeddings[1 : len(texts) + 1].to("cpu", copy=True).numpy()


def make_encoders(model, max_tokens, *, graphs):
    turns = Turns() if model.device.type == "cuda" else None
    return [Encoder(model, max_tokens, graphs=graphs, turns=turns) for _ in range(CONCURRENCY)]


@contextlib.asynccontextmanager
async def open_encoding_batcher(gpu, encoders, max_tokens, max_pending=None):
    """Each running batch has an encoder and a stream to itself, and waits for no other's work."""
    async with contextlib.AsyncExitStack() as stack:
        # PyTorch can leave its default stream, since no tensor passes from one encoder to another.
        idle = [
            (await stack.enter_async_context(gpu.fork(library_stream=True)), encoder)
            for encoder in encoders
        ]

        async def encode(texts):
            fork, encoder = idle.pop()
            try:
                return await fork.run_sync(encoder, texts)
            finally:
                idle.append((fork, encoder))

        async with trio_gpu.open_batcher(
            encode, max_size=max_tokens, weight=len, max_pending=max_pending, concurrency=len(idle)
        ) as batcher:
            yield batcher


@contextlib.asynccontextmanager
async def open_service(options):
    """Trio's side of the server. It yields `embed`, once the model is warm."""
    async with trio_gpu.open_gpu_executor() as gpu:
        tokenizer, model = await gpu.run_sync(load, options.model, str(gpu.device))
        graphs = gpu.device.kind == "cuda"
        encoders = await gpu.run_sync(
            partial(make_encoders, model, options.max_tokens, graphs=graphs)
        )
        in_thread = partial(trio.to_thread.run_sync, tokenize, tokenizer)
        async with (
            trio_gpu.open_batcher(
                in_thread, max_size=256, max_pending=options.max_pending
            ) as tokenizing,
            open_encoding_batcher(
                gpu, encoders, options.max_tokens, options.max_pending
            ) as encoding,
        ):

            async def embed(text, deadline):
                # The batchers see a Trio deadline. They would not see an `asyncio.timeout`.
                with trio.fail_after(max(deadline - time.monotonic(), 0)):
                    return await encoding.submit(await tokenizing.submit(text))

            yield embed


class Question(pydantic.BaseModel):
    text: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Answer(pydantic.BaseModel):
    embedding: list[float]


async def read_text(request, seconds):
    """FastAPI would read a body of any size, for any length of time."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY:
                    raise HTTPException(
                        413, f"the body is too large: send at most {MAX_BODY} bytes"
                    )
        return Question.model_validate_json(body).text
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {seconds} s") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise HTTPException(400, f'send JSON such as {{"text": "Hello"}}. {problem}') from None


def make_app(embed, seconds):
    """`embed(text, deadline)` is awaited from asyncio. The deadline is by `time.monotonic`."""
    app = fastapi.FastAPI(openapi_url=None)

    @app.post("/embed")
    async def answer(request: fastapi.Request) -> Answer:
        deadline = time.monotonic() + seconds
        text = await read_text(request, seconds)
        try:
            return Answer(embedding=(await embed(text, deadline)).tolist())
        except trio_gpu.OverloadedError:
            problem = "overloaded: too many requests are waiting"
        except (trio.TooSlowError, TimeoutError):
            problem = f"overloaded: no answer within {seconds} s"
        except (trio_gpu.BrokenGpuError, trio.ClosedResourceError):
            problem = "the server is stopping"
        raise HTTPException(503, problem, {"Retry-After": "1"})

    return app


async def listen(embed, options):
    config = uvicorn.Config(
        make_app(embed, options.deadline),
        options.host,
        options.port,
        lifespan="off",
        access_log=False,
        # Or else a client that has stopped reading would keep the process from exiting.
        timeout_graceful_shutdown=math.ceil(options.deadline) + 1,
    )
    server = uvicorn.Server(config)
    # A full collection would search all of PyTorch's objects, and stop the loop while it did.
    gc.collect()
    gc.freeze()
    try:
        await server.serve()
    except asyncio.CancelledError:
        if server.started:
            await server.shutdown()  # so that the requests in hand get their 503
        raise
    finally:
        gc.unfreeze()


async def serve(options):
    # A device fault cancels this block. In a lifespan handler, it would leave the server listening.
    async with open_portal(open_service(options)) as portal:
        await listen(partial(portal.call, portal.value), options)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default=MODEL, help="a BERT model with mean pooling: its name, or a folder")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--deadline", type=float, default=1.0, metavar="SECONDS", help="for each request")
    add("--max-tokens", type=int, default=4096, metavar="N", help="in a batch")
    add("--max-pending", type=int, default=1024, metavar="N", help="requests that may wait")
    options = parser.parse_args(arguments)
    for name in "deadline", "max_tokens", "max_pending":
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number above 0")
    if not 0 <= options.port < 1 << 16:
        parser.error("--port must be from 0 to 65535")
    return options


def main(arguments=None):
    try:
        asyncio.run(serve(parse(arguments)))
    except KeyboardInterrupt:
        pass
    except trio_gpu.BrokenGpuError as error:
        sys.exit(f"error: the device has failed, and only a new process can use it: {error}")
    except (OSError, ValueError, trio_gpu.NoGpuError) as error:
        sys.exit(f"error: cannot serve: {error}")


if __name__ == "__main__":
    main()
