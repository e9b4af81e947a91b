"""Dtypes that NumPy calls equal can differ, and no array may get another's from a cache."""

import numpy as np
import pytest
from numba import cuda

FIELDS = [("low", "i8"), ("high", "i8")]
PACKED, ALIGNED = np.dtype(FIELDS), np.dtype(FIELDS, align=True)


@pytest.mark.parametrize(
    ("dtypes", "difference"),
    [
        ((PACKED, ALIGNED), lambda dtype: dtype.alignment),
        ((PACKED, np.dtype((np.record, PACKED))), lambda dtype: dtype.type),
        ((np.dtype([("in", PACKED)]), np.dtype([("in", ALIGNED)])), lambda d: d["in"].alignment),
        ((np.dtype("l"), np.dtype("q")), lambda dtype: dtype.type),
        ((np.dtype("M8[s]"), np.dtype("M8[1000ms]")), np.datetime_data),
        (
            (np.dtype("u1"), *(np.dtype("u1", metadata={"enum": {key: 0}}) for key in "ab")),
            lambda dtype: dtype.metadata,
        ),
    ],
)
async def test_each_array_keeps_its_own(gpu, dtypes, difference):
    for dtype in dtypes:
        assert dtype == dtypes[0]
        x = await gpu.to_device(np.zeros(3, dtype))
        for array in x, x[1:], await gpu.empty(3, dtype), await gpu.to_host(x):
            assert difference(array.dtype) == difference(dtype)


@cuda.jit
def set_high(records, value):
    records[0].high = value


async def test_only_an_aligned_record_needs_an_aligned_address(gpu):
    blob = await gpu.zeros(17, np.uint8)
    await gpu.launch(set_high, blob[:16].view(ALIGNED), 0, threads=1)
    await gpu.launch(set_high, blob[1:].view(PACKED), 7, threads=1)
    assert (await gpu.to_host(blob[1:].view(PACKED))).tolist() == [(0, 7)]
    with pytest.raises(ValueError, match="multiple of 8"):
        blob[1:].view(ALIGNED)


async def test_renaming_the_fields_of_one_array_renames_no_other(gpu):
    data = np.zeros(11, FIELDS)
    x = await gpu.to_device(data)
    for array in data, await gpu.to_host(x), await gpu.pinned_empty(11, FIELDS), x:
        array.dtype.names = "high", "low"
        assert x.dtype.names == (await gpu.empty(11, FIELDS)).dtype.names == ("low", "high")


async def test_a_kernel_finds_a_field_by_the_name_that_it_has_now(gpu):
    @cuda.jit
    def set_inner_high(records):
        records[0].inner.high = 1

    data = np.zeros(1, [("inner", FIELDS)])
    for _ in range(2):
        await gpu.run(set_inner_high, data, threads=1)
    data.dtype["inner"].names = "high", "low"
    await gpu.run(set_inner_high, data, threads=1)
    assert data.tolist() == [((1, 1),)]
