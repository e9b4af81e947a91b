"""The CUDA Array Interface, on a stand-in GPU whose memory is the host's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2
from numpy.lib.format import descr_to_dtype
from support.hopper import backend_of, open_hopper

from trio_gpu._arrays import dlpack


@pytest.fixture
async def hopper(monkeypatch):
    async with open_hopper() as gpu:
        monkeypatch.setattr(backend_of(gpu), "export_stream", 1, raising=False)
        monkeypatch.setattr(type(gpu._stream), "add_stream_wait", lambda *args: None)
        yield gpu


class Theirs:
    def __init__(self, array, **changes):
        self.array, self.interface = array, {**array.__array_interface__, **changes}

    @property
    def __cuda_array_interface__(self):
        return self.interface


@pytest.mark.parametrize(
    "dtype", [bfloat16, float8_e5m2, [("id", "i1"), ("in", [("weights", bfloat16, 2)])]]
)
async def test_numpy_reads_the_dtype_that_we_export(hopper, dtype):
    x = await hopper.empty(3, np.dtype(dtype, align=True))
    interface = x.__cuda_array_interface__
    assert descr_to_dtype(interface.get("descr", interface["typestr"])) == x.dtype


async def test_dlpack_is_asked_what_plain_bytes_stand_for(hopper):
    x = await hopper.to_device(np.array([1, 2], bfloat16))

    class Both(Theirs):
        def __dlpack__(self, *, stream, **options):
            return x.__dlpack__(stream=-1, **options)

        def __dlpack_device__(self):
            return dlpack.CUDA, 0

    data = await hopper.to_host(x)
    assert (await hopper.to_host(Both(data))).dtype == bfloat16
    assert (await hopper.to_host(Theirs(data))).dtype == "V2"


async def test_a_producers_kind_of_integers_reaches_no_other_array(hopper):
    await hopper.to_host(Theirs(np.zeros(93, np.int16), shape=(np.int8(93),)))
    x = await hopper.empty(93, np.int16)
    assert (type(x.shape[0]), x.nbytes) == (int, 186)
    with pytest.raises(TypeError, match="float"):
        await hopper.to_host(Theirs(np.zeros(93, np.int16), shape=(93.0,)))
