"""Host views against NumPy, for arrays of any strides and pieces that end anywhere."""

import numpy as np
import pytest

from trio_gpu._native.views import host_view

from .fakes import carry_out, host_copy

GAPS = np.dtype({"names": ["a", "b"], "formats": ["u2", "u4"], "offsets": [1, 6], "itemsize": 13})
GAP_FIELDS = ((1, 3), (6, 10))
DTYPES = [np.dtype(each) for each in ("u1", "u2", "u4", "u8", "V16", "V3")] + [GAPS]


def random_view(random):
    """Returns some bytes, and a function that makes the same view of any such bytes."""
    dtype = DTYPES[random.integers(len(DTYPES))]
    shape = random.integers(1, 8, random.integers(0, 5))
    cuts = [
        slice(random.choice([None, None, 1]), None, random.choice([1, 1, 1, -1, 2, -3]))
        for _ in shape
    ]
    order = random.permutation(len(shape)) if random.integers(2) else range(len(shape))
    shift, base_order = int(random.integers(3)), random.choice(["C", "F"])

    def view(memory):
        whole = memory[shift:].view(dtype).reshape(shape, order=base_order)
        return whole[(*cuts, ...)].transpose(order)

    return random.integers(0, 256, shift + int(shape.prod()) * dtype.itemsize, np.uint8), view


def packed(array, fortran):
    """NumPy would leave out the gaps of records, which are read too."""
    return array.view(f"V{array.itemsize}").tobytes("F" if fortran else "C")


def after_unpacking(memory, view, source, fortran):
    expected = memory.copy()
    target = view(expected)
    values = source.view(target.dtype).reshape(target.shape, order="F" if fortran else "C")
    for name in target.dtype.names or [...]:
        target[name] = values[name]
    return expected


def cases(seed, count):
    random = np.random.default_rng(seed)
    for _ in range(count):
        memory, view = random_view(random)
        array, fortran = view(memory), bool(random.integers(2))
        host = host_view(array, GAP_FIELDS if array.dtype == GAPS else (), fortran)
        source = random.integers(0, 256, array.nbytes, np.uint8)
        expected = after_unpacking(memory, view, source, fortran)
        yield host, packed(array, fortran), source, memory, expected


def test_a_view_is_packed_and_unpacked_as_numpy_would():
    for host, contents, source, memory, expected in cases(1, 1500):
        found = np.full(host.nbytes + 8, 0xEE, np.uint8)
        host.pack_into(found.ctypes.data)
        assert found.tobytes() == contents + b"\xee" * 8
        host.unpack(source.ctypes.data)
        assert np.array_equal(memory, expected)
        if host.nbytes:
            assert (host.start, host.stop) == np.lib.array_utils.byte_bounds(host.array)


@pytest.mark.parametrize("staging_bytes", [16, 64, 256, 1024])
def test_pieces_may_end_in_the_middle_of_a_row_an_item_or_a_field(device, staging_bytes):
    """A ring's pieces are a sixteenth of its staging."""
    stream, rings = device.stream(), 0
    for host, contents, source, memory, expected in cases(staging_bytes, 250):
        if staging_bytes < host.nbytes <= 12 * staging_bytes:
            rings += 1
            found = np.zeros_like(source)
            carry_out(stream, host_copy(stream, True, host, found, staging_bytes))
            assert found.tobytes() == contents
            carry_out(stream, host_copy(stream, False, host, source, staging_bytes))
            assert np.array_equal(memory, expected)
    assert rings > 5


@pytest.mark.parametrize(
    "array",
    [
        np.broadcast_to(np.arange(3), (4, 2, 3)),
        np.broadcast_to(np.arange(3)[:, None], (3, 5)),
        np.broadcast_to(np.int8(7), (6, 6)),
        np.lib.stride_tricks.sliding_window_view(np.arange(9), 4),
        np.arange(3**6).reshape((3,) * 6)[(slice(None, None, 2),) * 6][(None,) * 26],
    ],
)
def test_items_that_overlap_or_have_many_axes_are_read(array):
    found = np.zeros(array.nbytes, np.uint8)
    host_view(array).pack_into(found.ctypes.data)
    assert found.tobytes() == array.tobytes()


def test_an_array_cannot_be_resized_while_it_or_a_part_of_it_has_a_view():
    owner = np.zeros(8)
    for part in (
        lambda: owner,
        lambda: owner[2:][::2],
        lambda: np.asarray(memoryview(owner[2:])),
        lambda: np.lib.stride_tricks.sliding_window_view(owner, 2),
    ):
        view = host_view(part())
        with pytest.raises(ValueError, match="resize"):
            owner.resize(1 << 20, refcheck=False)
        del view
    owner.resize(1 << 20, refcheck=False)
