"""32 streams decode from asyncio tasks, beside a blocking loop and a plain batcher.

The model has distilgpt2's shape and random weights, and every way runs it by the example's decoder.
"""

import asyncio
import contextlib
import importlib
import statistics
import time
from functools import partial
from importlib.util import find_spec

import trio

import trio_gpu

from .harness import check, device_name, peer

STREAMS, PROMPT = 32, 16
OURS, PLAIN, BLOCKING = "the batcher", "asyncio.Queue and to_thread", "a blocking loop"
#: For each way to start, the least time from the first stream's start to the last's, in steps.
STARTS = {"starting together": 0, "joining one by one": 4}
#: Batches of other sizes round differently, so a token may fall this far short of the likeliest.
TOLERANCE = 1e-2


def make_model(device, quick):
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    shape = (
        {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 1000} if quick else {"n_layer": 6}
    )
    # With the default range, attention matters so little that a wrong cache could go unseen.
    config = transformers.GPT2Config(initializer_range=0.1, bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(0)
    prompts = torch.randint(config.vocab_size, (STREAMS, PROMPT)).tolist()
    return transformers.GPT2LMHeadModel(config).to(device).eval(), prompts


def check_greedy(model, prompts, outputs):
    """By the model's own forward pass, with no cache."""
    torch = importlib.import_module("torch")
    tokens = torch.tensor([a + b for a, b in zip(prompts, outputs, strict=True)]).to(model.device)
    with torch.inference_mode():
        logits = model(tokens[:, :-1]).logits[:, PROMPT - 1 :]
        chosen = logits.gather(2, tokens[:, PROMPT:, None])[..., 0]
        check((logits.amax(2) - chosen).max().item() < TOLERANCE, "the decoded tokens")


def following(step, token):
    return type(step)(step.slot, step.start + len(step.tokens), [token])


def blocking(decoder, steps, length):
    outputs = []
    for _ in range(length):
        outputs.append(decoder(steps))
        steps = list(map(following, steps, outputs[-1]))
    return [list(tokens) for tokens in zip(*outputs, strict=True)]


async def in_streams(submit, steps, length, spread):
    async def stream(step):
        tokens = []
        for _ in range(length):
            tokens.append(await submit(step))
            step = following(step, tokens[-1])
        return tokens

    tasks = []
    for step in steps:
        tasks.append(asyncio.create_task(stream(step)))
        if spread:
            await asyncio.sleep(spread / len(steps))
    return await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def open_plain_batcher(decoder):
    queue, loop = asyncio.Queue(), asyncio.get_running_loop()

    async def serve():
        while True:
            waiting = [await queue.get()]
            while not queue.empty():
                waiting.append(queue.get_nowait())
            steps, futures = zip(*waiting, strict=True)
            for future, token in zip(futures, await asyncio.to_thread(decoder, steps), strict=True):
                future.set_result(token)

    def submit(step):
        queue.put_nowait((step, future := loop.create_future()))
        return future

    async with asyncio.TaskGroup() as group:
        serving = group.create_task(serve())
        yield submit
        serving.cancel()


async def compare(device, quick):
    """{(a way, how the streams start): its tokens a second, and its batches, in each turn}"""
    example = importlib.import_module("examples.text_server")
    length, turns = (6, 2) if quick else (100, 6)
    figures, batches = {}, 0

    def decoder(steps):
        nonlocal batches
        batches += 1
        return decode(steps)

    async def run(name, way, *args):
        before, start = batches, time.perf_counter()
        outputs = await way(*args)
        took = time.perf_counter() - start
        check_greedy(model, prompts, outputs)
        figures.setdefault(name, []).append((STREAMS * length / took, batches - before))
        return took

    async def on_this_thread():
        return blocking(decoder, steps, length)

    async with (
        trio_gpu.open_gpu_executor(device) as gpu,
        trio_gpu.open_batcher(partial(gpu.run_sync, decoder), max_size=64) as batcher,
        open_plain_batcher(decoder) as plain,
    ):
        model, prompts = make_model(str(gpu.device), quick)
        decode = example.Decoder(model)
        steps = [example.Step(slot, 0, prompt) for slot, prompt in enumerate(prompts)]
        # The ways take turns, so that a change in the machine's speed falls on all of them.
        for _ in range(turns):
            step_seconds = await run((BLOCKING, "starting together"), on_this_thread) / length
            for start, lag in STARTS.items():
                for name, submit in (OURS, batcher.submit), (PLAIN, plain):
                    await run((name, start), in_streams, submit, steps, length, lag * step_seconds)
    return figures


async def measure(gpu, report, quick):
    missing = [name for name in ("torch", "transformers", "fastapi") if not find_spec(name)]
    if missing:
        report.skip(missing[0], "not installed")
        return
    if gpu.device.kind == "cuda" and peer(gpu, report, "torch") is None:
        return
    # A thread has only one Trio run, and this thread's is the one that measures.
    figures = await trio.to_thread.run_sync(asyncio.run, compare(device_name(gpu), quick))
    rates = {}
    for (way, start), turns in figures.items():
        rate, batches = map(statistics.median, zip(*turns[1:], strict=True))
        name = f"{STREAMS} streams {start}, {way}"
        rates[way, start] = report.add(name, rate, "tokens/s", note=f"{batches:.0f} batches")
    for start in STARTS:
        name = f"{STREAMS} streams {start}, {OURS} / {PLAIN}"
        report.add(name, rates[OURS, start] / rates[PLAIN, start], "x", 1)
