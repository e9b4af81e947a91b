"""A view of some fields of a table has the others in its gaps, and no call may write those."""

from functools import partial

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import AT_ONCE, INLINE, ONE

from trio_gpu import crypto

ROW = np.dtype([("id", "i8"), ("score", "f4"), ("rank", "i4")])
PADDED = np.dtype([("tag", "i1"), ("score", "f8")], align=True)
#: Numbers of rows that are copied by the task, by threads, and in pieces.
each_size = pytest.mark.parametrize(
    "size", [6, INLINE // 16 + 8, AT_ONCE // 16 + 8], ids=["small", "medium", "large"]
)


def some_of(dtype, *names):
    return np.empty(0, dtype)[list(names)].dtype


def filled(shape, dtype, byte):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = byte
    return array


def same_bytes(first, second):
    return np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))


@cuda.jit
def replace_ends(rows, new):
    """numba copies all the bytes of a record, its gaps too."""
    rows[0] = new[0]
    rows[-1] = new[0]


@cuda.jit
def set_score_and_rank(scores, ranks):
    scores[-1].score = 2.5
    ranks[-1].rank = 3


@each_size
@pytest.mark.parametrize("where", ["ordinary", "pinned", "reversed"])
async def test_to_host_and_run_write_only_the_views_fields(gpu, size, where):
    table = await gpu.pinned_empty(size, ROW) if where == "pinned" else np.empty(size, ROW)
    table[...] = expected = filled(size, ROW, 1)
    view = table[["score"]][:: -1 if where == "reversed" else 1]
    await gpu.to_host(await gpu.to_device(filled(size, view.dtype, 2)), out=view)
    expected["score"] = filled(1, "f4", 2)
    assert same_bytes(table, expected)
    await gpu.run(replace_ends, view, filled(1, view.dtype, 3), **ONE)
    expected["score"][[0, -1]] = filled(1, "f4", 3)
    assert same_bytes(table, expected)


#: One of these has gaps inside a nested record, one in a sub-array, and one is out of order.
AWKWARD = [
    np.dtype([("first", "u1"), ("in", some_of(ROW, "score"))]),
    np.dtype([("in", some_of(ROW, "id", "rank"), (2, 3))]),
    some_of(ROW, "rank", "id"),
]


def own_bytes(dtype):
    """For each byte of an item, whether a field has it."""
    if dtype.subdtype:
        return np.tile(own_bytes(dtype.base), dtype.itemsize // dtype.base.itemsize)
    own = np.full(dtype.itemsize, not dtype.names)
    for field, offset in (dtype.fields or {}).values():
        own[offset : offset + field.itemsize] = own_bytes(field)
    return own


@pytest.mark.parametrize("dtype", AWKWARD)
async def test_gaps_are_found_at_any_depth(gpu, dtype):
    expected = np.tile(np.where(own_bytes(dtype), 2, 1), 3).tolist()
    out = await gpu.to_host(await gpu.to_device(filled(3, dtype, 2)), out=filled(3, dtype, 1))
    assert out.view(np.uint8).tolist() == expected
    blob = await gpu.to_device(filled(3 * dtype.itemsize, np.uint8, 1))
    await gpu.to_device(filled(3, dtype, 2), out=blob.view(dtype))
    assert (await gpu.to_host(blob)).tolist() == expected


async def test_one_record_may_be_larger_than_a_piece_of_a_copy(gpu):
    table = filled(1, [("id", "i4"), ("pixels", "u1", AT_ONCE), ("rank", "i4"), ("x", "i4")], 1)
    view = table[["pixels", "x"]]
    await gpu.to_host(await gpu.to_device(filled(1, view.dtype, 2)), out=view)
    assert table["id"] == table["rank"] == 0x01010101
    assert (table["pixels"] == 2).all() and table["x"] == 0x02020202


async def test_a_lone_record_is_written_back_by_its_fields(gpu):
    @cuda.jit
    def set_score(row, whole):
        row.score = 2.5
        whole[0] = 9

    table = np.zeros(1, ROW)
    await gpu.run(set_score, table[["score"]][0], table["id"], **ONE)
    assert table.tolist() == [(9, 2.5, 0)]


@each_size
@pytest.mark.parametrize("ranks", [["rank"], ["rank", "score"], ["id", "score", "rank"]])
async def test_two_arguments_may_be_fields_of_one_table(gpu, size, ranks):
    table = np.zeros(size, ROW)
    await gpu.run(set_score_and_rank, table[["id", "score"]], table[ranks], **ONE)
    assert table[-1].tolist() == (0, 2.5, 3)


async def test_other_fields_may_be_changed_during_a_run(gpu):
    table = np.zeros(4, ROW)

    async def count():
        nonlocal counted
        while True:
            table["id"] += 1
            counted += 1
            await trio.lowlevel.checkpoint()

    counted = 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(count)
        for _ in range(3):
            await gpu.run(replace_ends, table[["score"]], np.ones(1, ROW)[["score"]], **ONE)
        nursery.cancel_scope.cancel()
    assert (table["id"] == counted).all() and table["score"].tolist() == [1, 0, 0, 1]


async def test_a_view_on_the_device_gets_only_its_fields_too(gpu):
    table = await gpu.to_device(np.array([(1, 1.0, 1)] * 3, ROW))
    scores, new = table.view(some_of(ROW, "score")), np.array([(7, 2.5, 7)] * 3, ROW)[["score"]]
    await gpu.to_device(new[:1], out=scores[:1])
    await gpu.to_device(await gpu.to_device(new[:1]), out=scores[1:2])
    await gpu.to_device(new[0], out=scores[2:])
    await gpu.to_device(new[:0], out=scores[:0])
    assert (await gpu.to_host(table)).tolist() == [(1, 2.5, 1)] * 3


async def test_calls_that_write_plain_bytes_refuse_such_a_view(gpu, tmp_path):
    (path := tmp_path / "rows").write_bytes(data := bytes(range(32)))
    # The last field lies just where a struct of the first two would have its padding.
    table = np.zeros(2, np.dtype([("score", "f8"), ("id", "i4"), ("rank", "i4")], align=True))
    view = table[["score", "id"]]
    encrypt = partial(crypto.aes_ctr, gpu, bytes(16), bytes(16), data)
    on_device = (await gpu.to_device(table.tobytes())).view(table.dtype).view(view.dtype)
    for call in (
        lambda: gpu.read_file(path, out=on_device),
        lambda: encrypt(out=on_device),
        lambda: encrypt(out=view),
        lambda: encrypt(out=memoryview(view)),
        lambda: gpu.to_host(on_device, out=memoryview(view)),
    ):
        with pytest.raises(ValueError, match="gaps between its fields"):
            await call()
    expected = bytes(await encrypt())
    for out in np.zeros(3, PADDED)[1:], (await gpu.zeros(32, np.uint8)).view(PADDED):
        await encrypt(out=out)
        assert (out if type(out) is np.ndarray else await gpu.to_host(out)).tobytes() == expected


@each_size
async def test_arrays_that_we_make_get_their_padding_too(gpu, size):
    data = filled(size, PADDED, 5)
    x = await gpu.to_device(data, out=await gpu.zeros(size, PADDED))
    assert same_bytes(await gpu.to_host(x), data)
