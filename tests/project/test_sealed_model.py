"""examples/sealed_model.py. One test downloads a model, unless `HF_HUB_OFFLINE` is set."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from ..crypto import cobblestone
from ..crypto.hashing import noise

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
hub = pytest.importorskip("huggingface_hub")
minilm = pytest.importorskip("benchmarks.minilm")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("sealed_model")
    checkpoint = importlib.import_module("encrypted_checkpoint")

KEY = noise(32)


@pytest.fixture
def seal(tmp_path):
    def seal(plain):
        (tmp_path / "sealed").write_bytes(cobblestone.seal(plain, KEY, b""))
        return tmp_path / "sealed"

    return seal


@pytest.fixture
def downloads(gpu, monkeypatch):
    """What `to_host` has returned to the example."""
    to_host, seen = type(gpu).to_host, bytearray()

    async def record(*args, **options):
        array = await to_host(*args, **options)
        if sys._getframe(1).f_globals is vars(example):
            seen.extend(array.tobytes())
        return array

    monkeypatch.setattr(type(gpu), "to_host", record)
    return seen


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, stop=8, dtype="F32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


async def check_model(gpu, name, weights, sealed, downloads):
    await checkpoint.seal(gpu, KEY, weights, sealed)
    model = await example.load_model(gpu, KEY, sealed, name)
    plain = weights.read_bytes()
    assert downloads == plain[: 8 + int.from_bytes(plain[:8], "little")]

    def compare():
        usual = transformers.AutoModel.from_pretrained(name).to(str(gpu.device))
        ids = torch.arange(1000, 1024, device=usual.device).reshape(2, 12)
        with torch.no_grad():
            torch.testing.assert_close(dict(model(ids)), dict(usual(ids)))
        torch.testing.assert_close(model.state_dict(), usual.state_dict(), rtol=0, atol=0)

    await gpu.run_sync(compare)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads a model")
@pytest.mark.slow
async def test_the_real_model_gives_its_usual_outputs(gpu, tmp_path, downloads):
    weights = Path(hub.hf_hub_download(example.MODEL, "model.safetensors"))
    await check_model(gpu, example.MODEL, weights, tmp_path / "sealed", downloads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
async def test_a_small_model_gives_its_usual_outputs(gpu, tmp_path, downloads, dtype):
    config = transformers.BertConfig(
        vocab_size=1024, hidden_size=24, num_hidden_layers=2, intermediate_size=48
    )
    transformers.BertModel(config).to(dtype).save_pretrained(tmp_path)
    await check_model(gpu, tmp_path, tmp_path / "model.safetensors", tmp_path / "sealed", downloads)


@pytest.mark.parametrize("padding", range(8))
async def test_every_dtype_is_read_at_every_alignment(gpu, seal, padding):
    tensors = {
        str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in example.DTYPES.values()
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3)}
    plain = safetensors.save(tensors, metadata={"format": "pt"})
    end = 8 + int.from_bytes(plain[:8], "little")
    path = seal(file_of(plain[8:end] + b" " * padding, plain[end:]))

    found = await example.read_tensors(gpu, KEY, path)
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in found.values())
    assert {tensor.device for tensor in found.values()} == {torch.device(str(gpu.device))}
    assert safetensors.save({k: v.cpu().clone() for k, v in found.items()}) == safetensors.save(
        tensors
    )
    if padding == 0:
        assert len({tensor.untyped_storage().data_ptr() for tensor in found.values()}) == 1


BAD_FILES = [
    (b"", "not a safetensors file"),
    (b"PK\3\4" + noise(100), "not a safetensors file"),
    (file_of({"a": entry()})[:20], "cut short"),
    (file_of("{}".encode("utf-16")), "not UTF-8"),
    (file_of(b'{"a": '), "not JSON"),
    (file_of(b'{"\xff": 1}'), "not JSON"),
    (file_of(b"[" * 100_000), "not JSON"),
    (file_of([]), "not a JSON object"),
    (file_of({"a": 1}), "a needs a dtype"),
    (file_of({"a": entry(shape=[-1, -2])}, bytes(8)), "a needs"),
    (file_of({"a": entry(shape=[2.0])}, bytes(8)), "a needs"),
    (file_of({"a": entry(-8, 0)}, bytes(8)), "a needs"),
    (file_of({"a": entry(0, 0, shape=[2**62, 2**62, 0])}), "too large"),
    (file_of({"a": entry(dtype="F4")}, bytes(8)), "a has the dtype 'F4'"),
    (file_of({"a": entry(dtype="BF16")}, bytes(8)), r"a has 8 bytes, wrong for BF16 \[2\]"),
    (file_of({"a": entry(), "b": entry(4, 12)}, bytes(12)), "b overlaps"),
    (file_of({"a": entry(4, 12)}, bytes(12)), "gap"),
    (file_of({"a": entry()}, bytes(7)), "lists 8 bytes of tensors, but the file has 7"),
    (file_of({"a": entry()}, bytes(9)), "the file has 9"),
]


async def test_a_bad_file_is_refused_with_the_cause(gpu, seal):
    for plain, message in BAD_FILES:
        with pytest.raises(example.DamagedFile, match=message):
            await example.read_tensors(gpu, KEY, seal(plain))


async def test_a_false_length_brings_no_weights_to_the_host(gpu, seal, downloads):
    plain = safetensors.save({"a": torch.linspace(1, 2, 1000)})
    length = (len(plain) - 8).to_bytes(8, "little")
    with pytest.raises(example.DamagedFile, match="its length is wrong"):
        await example.read_tensors(gpu, KEY, seal(length + plain[8:]))
    assert downloads == length


def tied_model(device):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, False, device) for name in "abc"})
    model.b.weight = model.a.weight
    return model


@pytest.mark.parametrize("names", ["ac", "bc", "abc"])
async def test_a_tied_weight_needs_only_one_of_its_names(gpu, seal, names):
    model = tied_model(str(gpu.device))
    path = seal(safetensors.save({f"{name}.weight": torch.eye(2).bfloat16() for name in names}))
    await example.load_weights(gpu, KEY, path, model)
    assert model.a.weight is model.b.weight
    assert [layer.weight.tolist() for layer in model.values()] == [[[1, 0], [0, 1]]] * 3


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({}, r"Missing: \['c.weight'\]"),
        ({"c": torch.eye(2), "d": torch.eye(2)}, r"Not in the model: \['d.weight'\]"),
        ({"c": torch.ones(2)}, r"c.weight is torch.float32 \[2\] in the file, but .* \[2, 2\]"),
        ({"c": torch.eye(2).int()}, "c.weight is torch.int32"),
        ({"c": torch.eye(2), "b": torch.ones(2, 2)}, "is tied"),
    ],
)
async def test_the_file_of_another_model_changes_nothing(gpu, seal, others, message):
    model = tied_model(str(gpu.device))
    before = model.a.weight.tolist()
    tensors = {f"{name}.weight": tensor for name, tensor in {"a": torch.eye(2), **others}.items()}
    with pytest.raises(example.WrongModel, match=message):
        await example.load_weights(gpu, KEY, seal(safetensors.save(tensors)), model)
    assert model.a.weight.tolist() == before


async def test_a_model_that_is_not_on_the_device_is_refused(gpu, seal):
    model = tied_model("meta" if str(gpu.device) == "cpu" else "cpu")
    path = seal(safetensors.save({f"{name}.weight": torch.eye(2) for name in "ac"}))
    with pytest.raises(example.WrongModel, match=f"make the model on {gpu.device}"):
        await example.load_weights(gpu, KEY, path, model)


def test_the_command_line(gpu_device, seal, tmp_path, monkeypatch, capsys):
    def run(plain):
        arguments = ["key", str(seal(plain)), "w1 w2", "--model", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", [example.__file__, *arguments])
        runpy.run_path(example.__file__, run_name="__main__")
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIO_GPU_DEVICE", gpu_device)
    Path("key").write_bytes(KEY)
    minilm.save(tmp_path, tiny=True)
    expected = example.embed(transformers.AutoModel.from_pretrained(tmp_path), tmp_path, "w1 w2")
    plain = Path("model.safetensors").read_bytes()
    Path("model.safetensors").unlink()

    assert run(plain) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(SystemExit, match="error: what was sealed is not a safetensors file"):
        run(b"some other file")
