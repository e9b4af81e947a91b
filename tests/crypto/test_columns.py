"""Arrow's binary and string arrays as `messages`."""

import hmac
import subprocess
import sys
import uuid

import numpy as np
import pyarrow as pa
import pytest
from support.common import environment

from trio_gpu import crypto
from trio_gpu.crypto._messages import read_messages

from . import hashing, test_blake3

WORDS = ["ant", "", "Käfer", "a" * 2000, "nul\0", "", "ant", "wasp" * 9]
RAW = [word.encode() for word in WORDS]
KINDS = [pa.binary(), pa.string(), pa.large_binary(), pa.large_string()]
KINDS += [pa.binary_view(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]


def arrangements(column):
    """The column in several shapes, each with the items that it has."""
    yield column, slice(None)
    yield column[2:7], slice(2, 7)
    yield column[1:2], slice(1, 2)
    yield column[3:3], slice(0)
    yield pa.chunked_array([column[2:]]), slice(2, None)
    yield pa.chunked_array([column[:3], column[:0], column[3:]]), slice(None)
    yield pa.chunked_array([column[:3], column[3:]])[1:6], slice(1, 6)
    yield pa.chunked_array([], column.type), slice(0)


@pytest.mark.parametrize("kind", KINDS, ids=str)
async def test_every_type_sliced_and_chunked(gpu, kind):
    for column, span in arrangements(pa.array(WORDS, kind)):
        messages = RAW[span]
        assert (await crypto.sha256_many(gpu, column)).tobytes() == hashing.digests(messages)
        assert (await crypto.blake3_many(gpu, column)).tobytes() == test_blake3.digests(messages)
        tags = b"".join(hmac.digest(b"key", message, "sha256") for message in messages)
        assert (await crypto.hmac_sha256_many(gpu, b"key", column)).tobytes() == tags


@pytest.mark.parametrize("kind", [pa.binary(16), pa.uuid()], ids=str)
async def test_fixed_sizes(gpu, kind):
    messages = [uuid.UUID(int=7**n).bytes for n in range(8)]
    for column, span in arrangements(pa.array(messages, kind)):
        assert (await crypto.sha256_many(gpu, column)).tobytes() == hashing.digests(messages[span])


async def test_a_flat_column_is_not_copied(gpu):
    column = pa.array(RAW)
    for given in column[2:], pa.chunked_array([column[2:]]):
        assert (await read_messages(gpu, given)).data.ctypes.data == column.buffers()[2].address + 3


@pytest.mark.parametrize("kind", KINDS, ids=str)
async def test_nulls_are_refused_by_name(gpu, kind):
    column, before = pa.array(["a", "b", None, "c", None], kind), gpu.statistics()
    for given, index in (column, 2), (column[3:], 1), (pa.chunked_array([column[:2], column]), 4):
        with pytest.raises(ValueError, match=rf"messages has nulls.*messages\[{index}\]"):
            await crypto.blake3_many(gpu, given)
    assert gpu.statistics() == before
    assert (await crypto.sha256_many(gpu, column[:2])).tobytes() == hashing.digests([b"a", b"b"])


@pytest.mark.parametrize("kind", [pa.binary_view(), pa.string_view()], ids=str)
async def test_a_dictionary_of_views(gpu, kind):
    for column, span in arrangements(pa.array(WORDS, kind).dictionary_encode()):
        assert (await crypto.sha256_many(gpu, column)).tobytes() == hashing.digests(RAW[span])


async def test_a_null_in_a_dictionary_is_found(gpu):
    column = pa.DictionaryArray.from_arrays([0, 1], ["a", None])
    with pytest.raises(ValueError, match=r"nulls.*messages\[1\]"):
        await crypto.sha256_many(gpu, column)


async def test_what_is_no_column_of_messages(gpu):
    with pytest.raises(TypeError, match="its own offsets"):
        await crypto.sha256_many(gpu, pa.array(RAW), offsets=[0, 1])
    with pytest.raises(ValueError, match="1-D"):
        await crypto.sha256_many(gpu, pa.array([1, 2]))
    # Arrow checks only the last offset of an array that is made from buffers.
    buffers = [None, pa.py_buffer(np.array([0, 1 << 30, 3], np.int32)), pa.py_buffer(b"abc")]
    with pytest.raises(ValueError, match="offsets"):
        await crypto.blake3_many(gpu, pa.Array.from_buffers(pa.binary(), 2, buffers))
    assert gpu.statistics().launches == 0


@pytest.mark.quick_starts
def test_pyarrow_is_not_imported():
    program = (
        "import sys; from trio_gpu.crypto import _messages\n"
        "assert not _messages.is_column(b'') and 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True)
