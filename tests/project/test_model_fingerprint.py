"""The `fingerprint` function that the manual gives for a model."""

import ast

import pytest

from .test_docs import BLOCK, PAGES

torch = pytest.importorskip("torch")


@pytest.fixture
def fingerprint(gpu):
    blocks = [block[2] for page in PAGES for block in BLOCK.finditer(page.read_text("utf-8"))]
    [program] = [ast.parse(block) for block in blocks if "def fingerprint(" in block]
    program.body.pop()  # trio.run(main)
    exec(compile(program, "the manual", "exec"), names := {})

    async def on_the_device(**tensors):
        tensors = {name: tensor.to(str(gpu.device)) for name, tensor in tensors.items()}
        return await names["fingerprint"](gpu, tensors)

    return on_the_device


A, B = torch.arange(6.0).reshape(2, 3), torch.ones(2, 3)


async def test_it_covers_values_names_shapes_and_dtypes(fingerprint):
    models = [
        {"a": A, "b": B},
        {"a": A, "b": B + 1},
        {"a": B, "b": A},
        {"a": A, "c": B},
        {"a": A.reshape(3, 2), "b": B},
        {"a": A.view(torch.int32), "b": B},
        {"a": A.view(torch.float16), "b": B},
        {"a": A.view(torch.bfloat16), "b": B},
        {"a": A, "b": B, "c": torch.empty(0)},
        {"a": torch.tensor(1)},
        {"a": torch.tensor([1])},
        {},
    ]
    assert len({await fingerprint(**model) for model in models}) == len(models)


async def test_it_depends_on_neither_order_nor_strides(fingerprint):
    expected = await fingerprint(a=A, b=B)
    assert await fingerprint(b=B, a=A) == expected
    assert await fingerprint(a=A.T.contiguous().T, b=B) == expected
