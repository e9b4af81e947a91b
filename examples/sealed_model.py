"""Load a sealed safetensors file into a PyTorch model, with no copy of the weights on the host.

    (umask 077; set -C; head -c 32 /dev/urandom > key)
    weights=$(hf download --quiet sentence-transformers/all-MiniLM-L6-v2 model.safetensors)
    python examples/encrypted_checkpoint.py seal key "$weights" minilm.sealed
    python examples/sealed_model.py key minilm.sealed "A man is eating food."

The file is decrypted on the device. Only its header comes back, which has the tensors' names,
dtypes and shapes, and any metadata. While it loads, the device holds both the file and the model.
`load_weights` fills a module that you have made there. `load_model` makes one with transformers.
The names must match: to rename or drop some, do so between `read_tensors` and `fill`.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import trio
from encrypted_checkpoint import DamagedFile, load, read_key
from transformers import AutoConfig, AutoModel, AutoTokenizer

import trio_gpu
from trio_gpu import DeviceArray, GpuContext

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: The limit of the safetensors format, in bytes.
LONGEST_HEADER = 100_000_000
DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class WrongModel(Exception):
    pass


class Entry(NamedTuple):
    """A tensor in the header. `start` and `stop` count bytes from the header's end."""

    start: int
    stop: int
    name: str
    dtype: torch.dtype
    shape: list[int]


async def read_header(gpu: GpuContext, plain: DeviceArray) -> bytes:
    """A safetensors file is its header's length in 8 bytes, the header in JSON, and the data."""
    length = int.from_bytes((await gpu.to_host(plain[:8])).tobytes(), "little")
    if not 0 < length <= min(plain.size - 8, LONGEST_HEADER):
        raise DamagedFile("what was sealed is not a safetensors file, or is cut short")
    header = plain[8 : 8 + length]
    # A length that is too great would bring weights to the host. JSON has no byte below a tab.
    if await gpu.run_sync(lambda: torch.from_dlpack(header).min().item() < ord("\t")):
        raise DamagedFile("the safetensors header is not UTF-8 text, or its length is wrong")
    return (await gpu.to_host(header)).tobytes()


def parse_entry(name: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, stop)
        ):
            if dtype not in DTYPES:
                raise DamagedFile(f"{name} has the dtype {dtype!r}, not one of {', '.join(DTYPES)}")
            if stop - start != math.prod(shape) * DTYPES[dtype].itemsize:
                raise DamagedFile(f"{name} has {stop - start} bytes, wrong for {dtype} {shape}")
            if math.prod(filter(None, shape)) >= 2**63:  # an empty tensor passes the check above
                raise DamagedFile(f"{name} has a shape that is too large: {shape}")
            return Entry(start, stop, name, DTYPES[dtype], shape)
    raise DamagedFile(f"{name} needs a dtype, and a shape and two data_offsets in whole numbers")


def parse_header(header: bytes, data_size: int) -> list[Entry]:
    """Decryption proves that this is what was sealed, but not that it tells the truth."""
    try:
        table = json.loads(header.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"the safetensors header is not JSON: {error}") from None
    if not isinstance(table, dict):
        raise DamagedFile("the safetensors header is not a JSON object")
    table.pop("__metadata__", None)
    entries = sorted(parse_entry(name, fields) for name, fields in table.items())
    end = 0
    for entry in entries:
        if entry.start != end:
            raise DamagedFile(f"{entry.name} overlaps another tensor, or follows a gap")
        end = entry.stop
    if end != data_size:
        raise DamagedFile(f"the header lists {end} bytes of tensors, but the file has {data_size}")
    return entries


def as_tensor(data: torch.Tensor, entry: Entry) -> torch.Tensor:
    part = data[entry.start : entry.stop]
    if part.storage_offset() % entry.dtype.itemsize:
        part = part.clone()  # the format does not promise alignment, and a GPU needs it
    return part.view(entry.dtype).reshape(entry.shape)


async def read_tensors(gpu: GpuContext, key: bytes, path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a sealed safetensors file. Those that are aligned are views of one array."""
    plain = await load(gpu, key, path)
    header = await read_header(gpu, plain)
    entries = parse_header(header, plain.size - 8 - len(header))

    def split() -> dict[str, torch.Tensor]:
        data = torch.from_dlpack(plain)[8 + len(header) :]
        return {entry.name: as_tensor(data, entry) for entry in entries}

    return await gpu.run_sync(split)


def first_few(names: list[str]) -> str:
    return f"{names[:3]} and {len(names) - 3} more" if len(names) > 3 else str(names)


def fill(model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """Copy every weight, or none. As in `load_state_dict`, floats take the model's precision."""
    weights = model.state_dict(keep_vars=True)
    # Tied weights are one tensor with several names, and a file need have only one of them.
    sources = {weights[name]: tensor for name, tensor in tensors.items() if name in weights}
    missing = [name for name in weights if weights[name] not in sources]
    # Older files have buffers that the model now makes itself, such as BERT's position_ids.
    known = weights.keys() | dict(model.named_buffers()).keys()
    extra = [name for name in tensors if name not in known]
    if missing or extra:
        raise WrongModel(
            "the file is for another class of model, or is one shard of several. "
            f"Missing: {first_few(missing)}. Not in the model: {first_few(extra)}"
        )

    for name in filter(weights.__contains__, tensors):
        ours, theirs = weights[name], tensors[name]
        if ours.device != theirs.device:
            raise WrongModel(f"{name} is on {ours.device}: make the model on {theirs.device}")
        floats = ours.is_floating_point() and theirs.is_floating_point()
        if ours.shape != theirs.shape or not (floats or ours.dtype == theirs.dtype):
            found, wanted = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (theirs, ours))
            raise WrongModel(f"{name} is {found} in the file, but {wanted} in the model")
        if sources[ours] is not theirs and not torch.equal(sources[ours], theirs):
            raise WrongModel(f"{name} is tied to another weight, but they differ in the file")
    model.load_state_dict({name: sources[weight] for name, weight in weights.items()})


async def load_weights(gpu: GpuContext, key: bytes, path: Path, model: torch.nn.Module) -> None:
    await gpu.run_sync(fill, model, await read_tensors(gpu, key, path))


async def load_model(gpu: GpuContext, key: bytes, path: Path, name: str) -> torch.nn.Module:
    """Only the configuration comes from `name`, which is a model's name or folder."""

    def build() -> torch.nn.Module:
        # Not from_pretrained(state_dict=...), which copies the weights to the host by default.
        config = AutoConfig.from_pretrained(name)
        with torch.device(str(gpu.device)):
            return AutoModel.from_config(config).eval()

    model = await gpu.run_sync(build)
    await load_weights(gpu, key, path, model)
    return model


@torch.no_grad()
def embed(model: torch.nn.Module, name: str, text: str) -> list[float]:
    tokens = AutoTokenizer.from_pretrained(name)(text, truncation=True, return_tensors="pt")
    hidden = model(**tokens.to(model.device)).last_hidden_state
    return torch.nn.functional.normalize(hidden.mean(1))[0].tolist()


async def main(args: argparse.Namespace, key: bytes) -> None:
    async with trio_gpu.open_gpu_executor() as gpu:
        model = await load_model(gpu, key, args.sealed, args.model)
        print(await gpu.run_sync(embed, model, args.model, args.text))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("key", type=Path)
    parser.add_argument("sealed", type=Path)
    parser.add_argument("text", help="its embedding is printed")
    parser.add_argument("--model", default=MODEL, help="a name or folder, for config and tokenizer")
    arguments = parser.parse_args()
    try:
        trio.run(main, arguments, read_key(arguments.key))
    # transformers raises OSError or ValueError for a --model that it cannot read.
    except* (DamagedFile, WrongModel, OSError, ValueError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    except* (trio_gpu.NoGpuError, trio_gpu.GpuMemoryError, torch.OutOfMemoryError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
