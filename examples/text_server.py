"""A FastAPI app that streams a language model's text to many clients at once.

    uvicorn --app-dir examples text_server:app
    curl -N --json '{"prompt": "Once upon a time"}' http://127.0.0.1:8000/generate

Each request is a plain loop that submits one step after another, and the batcher runs the steps of
all the requests together. So requests join and leave between steps.

TEXT_SERVER_MODEL names another GPT-2 model, or a folder. Needs PyTorch, transformers, FastAPI and
uvicorn.
"""

import asyncio
import contextlib
import os
import signal
from functools import partial
from typing import Annotated, NamedTuple

import torch
import transformers
from fastapi import Body, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse

import trio_gpu

MODEL = os.environ.get("TEXT_SERVER_MODEL", "distilbert/distilgpt2")
#: So many requests are decoded at once. Each has room for so many tokens, with its prompt.
SLOTS, CONTEXT = 32, 512


class Step(NamedTuple):
    """Put `tokens` into a slot, after the first `start` that are there, and predict the next."""

    slot: int
    start: int
    tokens: list[int]


class Decoder:
    """GPT-2's layers, with a cache of keys and values in which each request has a slot."""

    def __init__(self, model):
        self.model, config = model.eval(), model.config
        self.heads = config.n_head
        shape = config.n_layer, SLOTS, CONTEXT, 2, self.heads, config.n_embd // self.heads
        self.cache = torch.zeros(shape, dtype=model.dtype, device=model.device)

    @torch.inference_mode()
    def __call__(self, steps):
        """Each step's likeliest next token. A prompt runs apart from the steps of one token."""
        found = {}
        for length in {len(step.tokens) for step in steps}:
            group = [step for step in steps if len(step.tokens) == length]
            found.update(zip([step.slot for step in group], self.predict(group), strict=True))
        return [found[step.slot] for step in steps]

    def predict(self, steps):
        gpt, device = self.model.transformer, self.model.device
        rows = torch.tensor([[step.slot, step.start, *step.tokens] for step in steps]).to(device)
        slots, starts, tokens = rows[:, 0], rows[:, 1:2], rows[:, 2:]
        positions = starts + torch.arange(tokens.shape[1], device=device)
        end = max(step.start + len(step.tokens) for step in steps)
        # This also hides whatever an earlier request has left in a slot.
        visible = torch.arange(end, device=device) <= positions[:, None, :, None]
        x = gpt.wte(tokens) + gpt.wpe(positions)
        for block, cache in zip(gpt.h, self.cache, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).unflatten(2, (3, self.heads, -1))
            cache[slots[:, None], positions] = qkv[:, :, 1:]
            keys, values = cache[slots, :end].permute(2, 0, 3, 1, 4)
            queries = qkv[:, :, 0].transpose(1, 2)
            mixed = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2).contiguous())
            x = x + block.mlp(block.ln_2(x))
        return self.model.lm_head(gpt.ln_f(x[:, -1])).argmax(1).tolist()


def load(device):
    decoder = Decoder(transformers.GPT2LMHeadModel.from_pretrained(MODEL).to(device))
    decoder([Step(0, 0, [0, 0]), Step(1, 0, [0])])  # or the first request would load the kernels
    return transformers.AutoTokenizer.from_pretrained(MODEL), decoder


@contextlib.asynccontextmanager
async def lifespan(app):
    app.state.free_slots = asyncio.Queue()
    for slot in range(SLOTS):
        app.state.free_slots.put_nowait(slot)
    try:
        async with trio_gpu.open_gpu_executor() as gpu:
            app.state.gpu = gpu
            app.state.tokenizer, decoder = await gpu.run_sync(load, str(gpu.device))
            decode = partial(gpu.run_sync, decoder)
            async with trio_gpu.open_batcher(decode, max_size=SLOTS) as app.state.batcher:
                yield
    except* trio_gpu.BrokenGpuError:
        # Only a new process can use the device again, and uvicorn would go on listening.
        signal.raise_signal(signal.SIGTERM)
        raise


app = FastAPI(lifespan=lifespan)


@app.exception_handler(RequestValidationError)
async def refuse(request, error):
    """FastAPI's own reply repeats the bad input, and fails on one that it cannot encode."""
    first = error.errors()[0]
    return JSONResponse({"detail": f"{first['loc'][-1]}: {first['msg']}"}, 422)


async def continuation(prompt, max_tokens):
    tokenizer, unsent = app.state.tokenizer, []
    step = Step(await app.state.free_slots.get(), 0, prompt)
    try:
        for _ in range(max_tokens):
            # If the client hangs up, its slot must not be given away while a batch still uses it.
            token = await app.state.batcher.submit(step, abandon_on_cancel=False)
            if token == tokenizer.eos_token_id:
                break
            step = Step(step.slot, step.start + len(step.tokens), [token])
            unsent.append(token)
            # A token may end in the middle of a character.
            if not (text := tokenizer.decode(unsent)).endswith("\N{REPLACEMENT CHARACTER}"):
                unsent.clear()
                yield text
    finally:
        app.state.free_slots.put_nowait(step.slot)
    yield tokenizer.decode(unsent)


@app.post("/generate")
async def generate(
    prompt: Annotated[str, Body()], max_tokens: Annotated[int, Body(ge=1, lt=CONTEXT)] = 64
):
    # Tokenizing holds up the loop, so a huge prompt is refused without it.
    if not 0 < len(prompt) <= 16 * CONTEXT:
        raise HTTPException(422, f"the prompt is empty, or over {16 * CONTEXT} characters long")
    # JSON can hold half of a surrogate pair, which is no text.
    tokens = app.state.tokenizer.encode(prompt.encode(errors="replace").decode(), verbose=False)
    if len(tokens) + max_tokens > CONTEXT:
        problem = (
            f"the prompt is too long: its {len(tokens)} tokens and max_tokens exceed {CONTEXT}"
        )
        raise HTTPException(422, problem)
    return StreamingResponse(continuation(tokens, max_tokens), media_type="text/plain")


@app.get("/healthz")
async def health():
    try:
        await app.state.gpu.synchronize()
    except Exception:
        raise HTTPException(503, "the device has failed") from None
    return {"free_slots": app.state.free_slots.qsize()}
