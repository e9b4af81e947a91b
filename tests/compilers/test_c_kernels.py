"""CuPy's and cuda.core's kernels, against the parameters that a cubin for an H100 declares."""

import ctypes
import functools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from cuda import core
from support.c_kernels import MIXED, SOURCE, numbers, scalars
from support.hopper import backend_of, launched, plan_of, pointer

from trio_gpu._backends import records

from .naming import check_is_named

ONE = {"grid": 1, "block": 1}


@functools.cache
def cubin():
    program = core.Program(SOURCE, "c++", core.ProgramOptions(arch="sm_90"))
    return bytes(program.compile("cubin").code)


def register(gpu, name):
    foreign = backend_of(gpu).foreign
    foreign[len(foreign)] = cubin(), name
    return len(foreign) - 1


def raw_kernel(gpu, name, **options):
    """Without a driver neither library can load anything, so each is told what it would get."""

    class Loaded(pytest.importorskip("cupy").RawKernel):
        kernel = SimpleNamespace(ptr=register(gpu, name))

    return Loaded(SOURCE, name, **options)


def core_kernel(gpu, name):
    class Loaded(core.Kernel):
        handle = register(gpu, name)
        __init__, __hash__, __eq__ = object.__init__, object.__hash__, object.__eq__

    return Loaded()


@pytest.fixture(params=[raw_kernel, core_kernel])
def make(request):
    return request.param


async def test_each_argument_arrives_as_its_bytes(hopper, make):
    out, args, kernel = await hopper.zeros(20, np.float64), scalars(), make(hopper, "every_kind")
    expected = [pointer(out[2:]), *(each.tobytes() for each in args[:-1]), bytes(8)]
    for _ in range(3):  # a cold launch, a first one and a routine one
        launch = await launched(hopper, kernel, out[2:], *args, grid=(2, 3), block=4)
        assert launch.parameters == expected
    assert (launch.grid, launch.block, launch.kind) == ((2, 3, 1), (4, 1, 1), records.LAUNCH)
    assert launch.function.name == "every_kind"


async def test_every_scalar_is_packed_as_cuda_cores_launch_packs_it(hopper):
    from cuda.core._kernel_arg_handler import ParamHolder

    out, kernel = await hopper.zeros(14, np.float64), core_kernel(hopper, "every_scalar")
    ours = (await launched(hopper, kernel, out, *numbers(), **ONE)).parameters
    theirs = ParamHolder((out._address, *numbers()))
    addresses = (ctypes.c_void_p * len(ours)).from_address(theirs.ptr)
    assert ours == list(map(ctypes.string_at, addresses, map(len, ours)))


async def test_a_kernel_may_have_no_parameters(hopper, make):
    launch = await launched(hopper, make(hopper, "nothing"), threads=300, shared_bytes=100_000)
    assert (launch.parameters, launch.grid, launch.shared_bytes) == ([], (2, 1, 1), 100_000)


async def test_nothing_is_assumed_of_what_it_does_with_its_arrays(hopper, make):
    kernel, a = make(hopper, "gather"), np.zeros(4, np.int32)
    launch = await launched(hopper, kernel, a, a.copy(), np.int64(1), np.int32(4), **ONE)
    plan = plan_of(hopper, kernel, launch)
    assert plan.written is plan.most_accesses is None


async def test_once_loaded_it_is_warm_for_any_arguments(hopper, make):
    kernel, x = make(hopper, "add"), await hopper.zeros(4, np.int64)
    with pytest.raises(trio.WouldBlock, match="prepare"):
        hopper.launch_nowait(kernel, x, np.int64(1), np.int32(4), **ONE)
    await hopper.prepare(kernel, x, np.int64(1), np.int32(4))
    hopper.launch_nowait(kernel, None, np.timedelta64(1, "s"), np.uint32(0), **ONE)
    with pytest.raises(TypeError, match="parameter 2 of add has 4 byte"):
        hopper.launch_nowait(kernel, x, np.int64(1), np.int64(4), **ONE)
    await hopper.synchronize()
    [launch] = backend_of(hopper).launches
    assert launch.parameters == [bytes(8), np.int64(1).tobytes(), bytes(4)]


@pytest.mark.parametrize("loaded", [False, True])
async def test_mistakes_never_reach_the_device(hopper, make, loaded):
    x, one, four = await hopper.zeros(4, np.int64), np.int64(1), np.int32(4)
    packed = np.zeros(1, [(name, MIXED[name]) for name in MIXED.names])[0]
    for error, words, args in [
        (TypeError, "add takes 3 argument.*got 2", (x, one)),
        (TypeError, "add takes 3 argument.*got 4", (x, one, four, four)),
        (TypeError, "parameter 1 of add has 8 byte.*int32, which has 4", (x, four, four)),
        (TypeError, "parameter 2 of add has 4 byte.*an array", (x, one, x)),
        (TypeError, "has 4 byte.*bool, which has 1", (x, one, True)),
        (TypeError, "which has 11.*align=True", (x, packed, four)),
        (TypeError, r"argument 1 .* Python int.*np\.int32", (x, 1, four)),
        (TypeError, r"Python float.*np\.float32", (x, 1.0, four)),
        (TypeError, "Python str", (x, "1", four)),
        (TypeError, "one by one", ((x, one, four),)),
        (TypeError, "Python objects", (x, np.zeros(1, [("a", "O")])[0], four)),
        (TypeError, "gpu.run", (np.zeros(4), one, four)),
    ]:
        kernel = make(hopper, "add")
        if loaded:
            await hopper.prepare(kernel, x, one, four)
        with pytest.raises(error, match=words):
            await hopper.launch(kernel, *args, **ONE)
    with pytest.raises(TypeError, match="give `grid` and `block`"):
        await hopper.launch(kernel, x, one, four, grid=1)
    with pytest.raises(ValueError, match=r"clusters of \(2, 1, 1\)"):
        await hopper.launch(make(hopper, "in_pairs"), x, grid=3, block=1)
    await hopper.synchronize()
    assert not backend_of(hopper).launches


async def test_the_timeline_and_a_fault_name_the_kernel(make, tmp_path):
    async def launch(gpu):
        x = await gpu.zeros(4, np.int64)
        await gpu.launch(make(gpu, "add"), x, np.int64(1), np.int32(4), **ONE)

    await check_is_named("add", launch, tmp_path)


@pytest.mark.parametrize(
    ("make", "package", "wanted", "versions"),
    [
        (raw_kernel, "cupy", ">=14.0", ["13.6.0", "9.6.0"]),
        (core_kernel, "cuda.core", ">=1.0", ["0.7.0"]),
    ],
)
async def test_only_an_earlier_version_is_refused_for_its_number(
    hopper, monkeypatch, make, package, wanted, versions
):
    kernel = make(hopper, "nothing")
    for version in versions:
        monkeypatch.setattr(f"{package}.__version__", version)
        words = f"{package}{wanted}, and this is {version}: install"
        with pytest.raises(TypeError, match=words):
            await hopper.launch(kernel, **ONE)
        with pytest.raises(TypeError, match=words):
            hopper.launch_nowait(kernel, **ONE)
    await hopper.synchronize()
    assert not backend_of(hopper).launches
    monkeypatch.setattr(f"{package}.__version__", "100.0.0a1")
    assert (await launched(hopper, kernel, **ONE)).function.name == "nothing"


async def test_a_cupy_that_lacks_what_we_use_is_refused_for_that(hopper, cupy, monkeypatch):
    monkeypatch.delattr(cupy._core.raw, "_get_raw_module")
    with pytest.raises(TypeError, match=r"cupy \d.*lacks.*_get_raw_module"):
        await hopper.launch(raw_kernel(hopper, "nothing"), **ONE)


async def test_cupys_source_tells_how_many_counts_threads_needs(hopper):
    x, n = await hopper.zeros((4, 8), np.int64), np.int32(8)
    with pytest.raises(ValueError, match=r"fill_2d indexes in 2 dimensions.*threads=32"):
        await hopper.launch(raw_kernel(hopper, "fill_2d"), x, n, threads=32)
    launch = await launched(hopper, raw_kernel(hopper, "fill_2d"), x, n, threads=x.shape)
    assert launch.block == (4, 8, 1)
    # These are in the same source.
    await launched(hopper, raw_kernel(hopper, "any_block"), x, n, threads=32)
    add = raw_kernel(hopper, "add")
    await launched(hopper, add, x, np.int64(1), n, threads=32)
    with pytest.raises(ValueError, match="add does not index along y"):
        await hopper.launch(add, x, np.int64(1), n, threads=x.shape)


@pytest.mark.parametrize(
    "body",
    [
        "uint3 at = threadIdx; out[at.y * n + at.x] = 1;",
        "if (threadIdx.x == threadIdx.y) out[threadIdx.y * n + threadIdx.x] = 1;",
    ],
)
async def test_cupys_kernel_is_refused_one_count_however_it_uses_y(hopper, body):
    source = f'extern "C" __global__ void fill_2d(long long *out, int n) {{ {body} }}'
    kernel, x = type(raw_kernel(hopper, "fill_2d"))(source, "fill_2d"), np.zeros(32, np.int64)
    with pytest.raises(ValueError, match="no count for y"):
        await hopper.run(kernel, x, np.int32(8), threads=32)


@pytest.mark.parametrize("position", ["blockIdx", "threadIdx"])
@pytest.mark.parametrize(("axis", "threads"), [("x", 512), ("y", (32, 32))])
async def test_cupys_kernel_is_refused_a_count_of_which_it_reads_only_a_part(
    hopper, position, axis, threads
):
    index = f"{position}.{axis}"
    source = f'extern "C" __global__ void fill_2d(long long *out, int n) {{ out[{index}] = 1; }}'
    kernel, x = type(raw_kernel(hopper, "fill_2d"))(source, "fill_2d"), np.zeros(512, np.int64)
    with pytest.raises(ValueError, match=f"by {index} alone"):
        await hopper.run(kernel, x, np.int32(8), threads=threads)


async def test_an_array_of_one_record_is_not_mistaken_for_a_pointer(hopper, make):
    kernel, pair, rest = make(hopper, "add"), np.zeros(1, "i4,i4"), (np.int64(1), np.int32(1))
    with pytest.raises(TypeError, match=r"array of one record.*array\[0\]"):
        await hopper.run(kernel, pair, *rest, **ONE)
    await launched(hopper, kernel, pair.view(np.uint8), *rest, **ONE)


async def test_cupys_cooperative_kernels_are_launched_so(hopper):
    kernel = raw_kernel(hopper, "nothing", enable_cooperative_groups=True)
    assert (await launched(hopper, kernel, **ONE)).kind == records.COOPERATIVE_LAUNCH


async def test_their_other_objects_are_refused(hopper, cupy):
    for thing, words in [
        (cupy.RawModule(code=SOURCE), "RawModule is not a kernel.*get_function"),
        (
            core.Program(SOURCE, "c++", core.ProgramOptions(arch="sm_90")),
            "Program is not a kernel.*get_kernel",
        ),
    ]:
        with pytest.raises(TypeError, match=words):
            await hopper.launch(thing, **ONE)


def test_cupy_compiles_into_its_cache_and_loads_nothing(cupy, monkeypatch, tmp_path):
    from trio_gpu._compilers.cupy_raw import stopping_before_the_load

    compiler, loaded = cupy.cuda.compiler, []

    class Module:
        def load(self, code):
            loaded.append(code)

    def compile_and_load():
        compiler._compile_module_with_cache(SOURCE, ("--std=c++17",), arch="90")

    def in_another_thread(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()

    cache = type(compiler._kernel_cache_backend)(str(tmp_path))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", cache)
    monkeypatch.setattr(
        compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin")
    )
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=Module))
    with stopping_before_the_load():
        compile_and_load()
    assert not loaded
    monkeypatch.delattr(compiler, "_compile_using_nvrtc_no_warning")
    compile_and_load()
    with stopping_before_the_load():
        in_another_thread(compile_and_load)
    assert [code[:4] for code in loaded] == [b"\x7fELF"] * 2


def test_cupy_loads_no_function_from_a_module_that_it_has_already(cupy, monkeypatch):
    from trio_gpu._compilers.cupy_raw import stopping_before_the_load

    raw, found = cupy._core.raw, []
    monkeypatch.setattr(raw, "_get_raw_module", lambda source: "the module")
    with stopping_before_the_load():
        found.append(raw._get_raw_module(SOURCE))
    assert not found and raw._get_raw_module(SOURCE) == "the module"
