"""Triton's kernels, compiled for an H100: the chosen variant, and the bytes that it gets."""

import collections
import dataclasses
import enum
import inspect
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from support.common import environment
from support.hopper import backend_of, launched, plan_of, pointer
from support.triton_kernels import axpy, every_scalar, matmul, scalars, tl, triton

import trio_gpu

from .naming import check_is_named

Pair = collections.namedtuple("Pair", "first second")
LIMIT = tl.constexpr(3)


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float


class Mode(enum.Enum):
    FAST = "fast"


@triton.jit(do_not_specialize=["loose"], do_not_specialize_on_alignment=["unaligned"])
def options(plain, loose, unaligned, declared: tl.int64, const: tl.const, FIXED: tl.constexpr):
    pass


def their_source(kernel, *args):
    """What Triton's own launch would compile. Its code for that needs PyTorch."""
    pytest.importorskip("torch")

    def as_tensor(value):
        if isinstance(value, tuple):
            items = [as_tensor(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, trio_gpu.DeviceArray):
            return SimpleNamespace(dtype=value.dtype.name, data_ptr=lambda: value._address)
        return value

    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    bind = triton.runtime.jit.create_function_from_signature(
        kernel.signature, kernel.params, backend
    )
    _, *source = kernel._pack_args(backend, {}, *bind(*map(as_tensor, args)))
    return summary(triton.compiler.ASTSource(kernel, *source))


def summary(source):
    attributes = {path: each for path, each in source.attrs.items() if each}
    return source.signature, repr(sorted(source.constants.items())), attributes


@pytest.fixture
def sources(monkeypatch):
    """For each cubin, what it was compiled from."""
    found, real = {}, triton.compile

    def spy(source, *args):
        compiled = real(source, *args)
        cubin = compiled.asm["cubin"] = bytes(bytearray(compiled.asm["cubin"]))
        found[id(cubin)] = summary(source), cubin
        return compiled

    monkeypatch.setattr(triton, "compile", spy)
    return lambda launch: found[id(launch.function.cubin)][0]


async def test_each_call_runs_the_variant_that_triton_would_choose(hopper, sources):
    x = await hopper.zeros(32, np.int32)
    numbers = [0, 1, 2, 16, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1]
    calls = [(n, n, n, n, x, 4) for n in numbers]
    calls += [(a, a, a, 3, a, 4) for a in (x, x[1:], x[4:], x[2:], x.view(np.bool_)[1:])]
    calls += [(v, v, v, True, x, 4) for v in (2**63, 1.0, True, None, tl.constexpr(2))]
    calls += [(v, v, v, 3, v, 4) for v in ((1, x), (16, x[1:]), Pair(2, (x, None)))]
    constants = 1, True, 1.0, 0.0, -0.0, "a", "b", (1, 2), (1, 3), tl.int8, tl.int16, Mode.FAST
    calls += [(2, 2, 2, 2, x, each) for each in (*constants, tl.constexpr(1), tl.constexpr(True))]
    for args in calls + calls[::-1]:
        launch = await launched(hopper, options, *args, grid=1)
        assert sources(launch) == their_source(options, *args), args


async def test_values_of_one_variant_share_its_code(hopper):
    x = await hopper.zeros(32, np.int32)
    for values in ((17, 33), (32, 48)):
        first, second = [
            await launched(hopper, options, n, n, n, n, x, float("nan"), grid=1) for n in values
        ]
        assert first.function is second.function


async def test_every_scalar_is_packed_as_tritons_launch_packs_it(hopper, sources):
    out, cell = await hopper.zeros(14, np.float64), await hopper.zeros(1, np.float32)
    launch = await launched(hopper, every_scalar, out, *scalars(cell), grid=(2, 3))
    assert sources(launch) == their_source(every_scalar, out, *scalars(cell))
    numbers = zip("iqQf?f", (-5, 2**40, 2**63 + 2**33, 0.1, True, 2.5), strict=True)
    declared = zip("bqeHdi", (100, 1, 0.1, 0x3DCC, 0.1, 7), strict=True)
    assert launch.parameters == [
        pointer(out),
        *(struct.pack(*each) for each in numbers),
        pointer(cell),
        *(struct.pack(*each) for each in declared),
        *[bytes(8)] * 2,
    ]
    assert (launch.grid, launch.block, launch.shared_bytes) == ((2, 3, 1), (128, 1, 1), 0)


async def test_launch_nowait_asks_for_prepare_for_each_variant(hopper):
    kernel, x = triton.jit(axpy.fn), await hopper.zeros(64, np.float32)
    await hopper.prepare(kernel, x, x, 2.0, 32, 64)
    hopper.launch_nowait(kernel, x[4:], x, 3.0, 48, 64, grid=1)
    for args, block in [((x, x, 2.0, 33, 64), None), ((x, x, 2.0, 32, 64), 64)]:
        with pytest.raises(trio.WouldBlock, match="prepare"):
            hopper.launch_nowait(kernel, *args, grid=1, block=block)
        await hopper.prepare(kernel, *args, block=block)
        hopper.launch_nowait(kernel, *args, grid=1, block=block)
    await hopper.synchronize()
    launches = backend_of(hopper).launches
    assert len({launch.function for launch in launches}) == 3
    assert [launch.block[0] for launch in launches] == [128, 128, 64]


async def test_a_capture_holds_each_launchs_own_variant(hopper):
    x = await hopper.zeros(64, np.float32)

    async def steps(recorder):
        for n in (32, 1):
            await recorder.launch(axpy, x, x, 2.0, n, 64, threads=129)

    await hopper.capture(steps)
    many, one = backend_of(hopper).launches
    assert (len(many.parameters), len(one.parameters), one.grid) == (6, 5, (2, 1, 1))


async def test_host_arrays_that_overlap_get_a_variant_that_suits_their_copies(hopper, sources):
    kernel, whole = triton.jit(axpy.fn), np.zeros(64, np.float32)
    for shift in (4, 1):
        launch = await launched(hopper, kernel, whole[shift:], whole, 2.0, 33, 64, grid=1)
        addresses = [int.from_bytes(each, "little") for each in launch.parameters[:2]]
        assert addresses[0] - addresses[1] == 4 * shift
        assert all(addresses[index] % 16 == 0 for (index,) in sources(launch)[2])


async def test_run_knows_what_is_written_and_whether_there_is_a_loop(hopper):
    x = await hopper.zeros(4, np.float32)
    plan = plan_of(hopper, axpy, await launched(hopper, axpy, x, x, 2.0, 33, 64, grid=1))
    assert (plan.written & {0, 1}, plan.most_accesses) == ({0}, 3)
    halves = x.view(np.float16)
    launch = await launched(hopper, matmul, x, halves, halves, 256, 128, 64, grid=1)
    plan = plan_of(hopper, matmul, launch)
    assert (plan.written & {0, 1, 2}, plan.most_accesses) == ({0}, None)
    assert launch.shared_bytes > 48 << 10


async def test_bfloat16_and_float8_tensors_have_their_own_types(hopper, sources, torch):
    for dtype, name in (torch.bfloat16, "*bf16"), (torch.float8_e4m3fn, "*fp8e4nv"):
        launch = await launched(hopper, options, torch.empty(4, dtype=dtype), *[0] * 5, grid=1)
        assert sources(launch)[0]["plain"] == name


async def test_one_autotune_config_gives_its_options_and_arguments(hopper, monkeypatch):
    seen, real = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: seen.append(args) or real(*args))
    config = triton.Config({"BLOCK": 256}, num_warps=8, num_stages=2)
    tuned, x = triton.autotune([config], key=[])(axpy), await hopper.zeros(4, np.float32)
    assert (await launched(hopper, tuned, x, x, 2.0, 3, grid=1)).block == (256, 1, 1)
    [(source, _, chosen)] = seen
    assert (source.constants, chosen["num_warps"], chosen["num_stages"]) == ({(4,): 256}, 8, 2)
    with pytest.raises(TypeError, match="takes 4 argument"):
        await hopper.launch(tuned, x, x, 2.0, 3, 256, grid=1)


def configured(kernel, **values):
    return triton.autotune([triton.Config(values)], key=[])(kernel)


async def test_arguments_may_follow_those_that_a_config_sets(hopper, sources):
    x = await hopper.zeros(4, np.int32)
    launch = await launched(hopper, configured(options, loose=7), 2, 3, 5, x, 4, grid=1)
    assert sources(launch) == their_source(options, 2, 7, 3, 5, x, 4)
    assert launch.parameters[:5] == [*map(struct.pack, "iiiq", (2, 7, 3, 5)), pointer(x)]


async def test_no_entry_of_a_config_is_ignored(hopper, monkeypatch):
    seen, real = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: seen.append(args[2]) or real(*args))
    x = await hopper.zeros(4, np.float32)
    tuned = configured(axpy, BLOCK=64, launch_cooperative_grid=True, debug=True)
    assert (await launched(hopper, tuned, x, x, 2.0, 3, grid=1)).function.cooperative
    assert seen[0]["debug"]
    with pytest.raises(TypeError, match="sets BLOCKS, which is neither"):
        await hopper.launch(configured(axpy, BLOCKS=64), x, x, 2.0, 3, 64, grid=1)


async def test_gluon_kernels_are_compiled_as_gluon(hopper):
    gluon = pytest.importorskip("triton.experimental.gluon")

    @gluon.jit
    def nothing(out, n):
        pass

    x = await hopper.zeros(4, np.float32)
    assert (await launched(hopper, nothing, x, 3, grid=1)).parameters[0] == pointer(x)


async def test_a_changed_global_is_refused_as_triton_refuses_it(hopper, monkeypatch):
    @triton.jit
    def limited(out):
        tl.store(out, LIMIT)

    x = await hopper.zeros(1, np.int32)
    await hopper.launch(limited, x, grid=1)
    for changed in (4, 3.0):
        monkeypatch.setitem(globals(), "LIMIT", tl.constexpr(changed))
        with pytest.raises(RuntimeError, match=r"LIMIT.*has changed"):
            await hopper.launch(limited, x, grid=1)


async def test_what_changes_after_the_first_launch_is_noticed(hopper, monkeypatch):
    kernel, x = triton.jit(axpy.fn), await hopper.zeros(4, np.float32)
    tuned, args = configured(kernel, BLOCK=64), (x, x, 2.0, 3)
    first = await launched(hopper, tuned, *args, grid=1)
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert (await launched(hopper, tuned, *args, grid=1)).function is not first.function
    tuned.configs[0].kwargs["BLOCK"] = 128
    with pytest.raises(RuntimeError, match="configs of axpy have changed"):
        await hopper.launch(tuned, *args, grid=1)
    await hopper.launch(kernel, *args, 64, grid=1)
    kernel.add_pre_run_hook(print)
    with pytest.raises(NotImplementedError, match="pre-run hooks"):
        await hopper.launch(kernel, *args, 64, grid=1)


async def test_constants_that_are_equal_but_differ_inside_have_their_own_code(hopper):
    x, values = await hopper.zeros(4, np.int32), [Scale(0.0), Scale(-0.0), Scale(0), Scale(0.0)]
    launches = [await launched(hopper, options, 2, 2, 2, 2, x, each, grid=1) for each in values]
    assert len({launch.function for launch in launches}) == 3


async def test_a_kernel_may_take_any_number_of_arguments(hopper, sources):
    if "VAR_POSITIONAL" not in inspect.getsource(triton.runtime.jit):
        pytest.skip("this Triton has no *args")

    @triton.jit
    def total(out, *rest):
        tl.store(out, rest[0] + rest[1])

    x = await hopper.zeros(4, np.int32)
    launch = await launched(hopper, total, x, 2, 16, grid=1)
    assert sources(launch) == their_source(total, x, 2, 16)
    assert launch.parameters[1:3] == [struct.pack("i", 2), struct.pack("i", 16)]


async def test_threads_needs_a_count_for_each_axis_of_the_programs(hopper):
    @triton.jit
    def rows(out):
        tl.store(out + tl.program_id(1) * 256 + tl.program_id(0) * 128 + tl.arange(0, 128), 1)

    x = await hopper.zeros((3, 256), np.int32)
    with pytest.raises(ValueError, match="indexes in 2 dimensions, and threads=768"):
        await hopper.launch(rows, x, threads=x.size)
    launch = await launched(hopper, rows, x, threads=(256, 3))
    assert (launch.grid, launch.block) == ((2, 3, 1), (128, 1, 1))


async def test_threads_is_refused_where_a_count_of_items_would_leave_some_out(hopper):
    x = await hopper.zeros(1024, np.float32)
    with pytest.raises(ValueError, match=r"only 64 item.*`grid=\(8, 1, 1\)`"):
        await hopper.launch(axpy, x, x, 2.0, x.size, 64, threads=x.size)
    assert (await launched(hopper, axpy, x, x, 2.0, x.size, 128, threads=x.size)).grid[0] == 8


async def test_mistakes_never_reach_the_device(hopper):
    @triton.jit
    def described(a):
        tiles = tl.make_tensor_descriptor(a, [64, 64], [64, 1], [16, 16])
        tiles.store([0, 0], tiles.load([16, 0]))

    x = await hopper.zeros(64, np.float32)
    good, rest = (x, x, 2.0, 3, 64), (x, 4)
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    too_large_a_half = *scalars(x)[:9], 1e6, *scalars(x)[10:]
    in_clusters = triton.autotune([triton.Config({}, num_ctas=2)], key=[])(axpy)
    for error, words, args, shape in [
        (TypeError, "takes 5 argument.*got 4.*BLOCK by position", (axpy, *good[:4]), {}),
        (TypeError, "takes 5 argument.*got 6", (axpy, *good, 1), {}),
        (TypeError, "gpu.run", (axpy, np.zeros(4), *good[1:]), {}),
        (TypeError, "scale of axpy cannot be a str", (axpy, x, x, "2", 3, 64), {}),
        (TypeError, "scale of axpy cannot be a complex", (axpy, x, x, 2j, 3, 64), {}),
        (TypeError, "BLOCK of axpy cannot be an array", (axpy, *good[:4], x), {}),
        (TypeError, "must be hashable", (axpy, *good[:4], [64]), {}),
        (TypeError, "cannot take dtype complex64", (axpy, x.view(np.complex64), *good[1:]), {}),
        (TypeError, "no records", (axpy, np.zeros(1, "i4,i4")[0], *good[1:]), {}),
        (TypeError, "declared of options cannot be a float", (options, 0, 0, 0, 0.5, *rest), {}),
        (TypeError, "declared of options cannot be an array", (options, 0, 0, 0, x, *rest), {}),
        (TypeError, "declared of options cannot be a tuple", (options, 0, 0, 0, (1,), *rest), {}),
        (ValueError, "does not fit .* i64", (options, 0, 0, 0, 2**63, *rest), {}),
        (ValueError, "does not fit .* fp16", (every_scalar, x, *too_large_a_half), {}),
        (ValueError, "32 times its num_warps", (axpy, *good), {"block": 96}),
        (ValueError, "32 times its num_warps", (axpy, *good), {"block": (32, 2)}),
        (ValueError, "leave shared_bytes out", (axpy, *good), {"shared_bytes": 16}),
        (TypeError, "grid is a function", (axpy, *good), {"grid": lambda meta: (1,)}),
        (TypeError, "best_config", (triton.autotune(configs, key=[])(axpy), *good[:4]), {}),
        (TypeError, r"Heuristics.*\.fn", (triton.heuristics({})(axpy), *good), {}),
        (TypeError, r"without \[grid", (axpy[(1,)], *good), {}),
        (NotImplementedError, "clusters", (in_clusters, *good), {}),
        (NotImplementedError, "scratch memory.*run_sync", (described, x), {}),
        (triton.CompilationError, "power of 2", (axpy, *good[:4], 3), {}),
    ]:
        with pytest.raises(error, match=words):
            await hopper.launch(*args, **{"grid": 1} | shape)
    await hopper.synchronize()
    assert not backend_of(hopper).launches


async def test_only_an_earlier_version_is_refused_for_its_number(hopper, monkeypatch):
    x = await hopper.zeros(4, np.float32)
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    with pytest.raises(TypeError, match=r"triton>=3.5, and this is 3.4.0: install"):
        await hopper.prepare(triton.jit(axpy.fn))
    for version in ("3.10.0+git1234", "4.0.0"):
        monkeypatch.setattr(triton, "__version__", version)
        await launched(hopper, triton.jit(axpy.fn), x, x, 2.0, 3, 64, grid=1)


async def test_a_release_that_lacks_an_import_is_refused_for_that(hopper, monkeypatch):
    monkeypatch.delitem(sys.modules, "trio_gpu._compilers.triton_jit", raising=False)
    monkeypatch.delattr(triton._utils, "type_canonicalisation_dict")
    with pytest.raises(TypeError, match=r"triton \d.*lacks.*type_canonicalisation_dict"):
        await hopper.prepare(triton.jit(axpy.fn))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"tmem_size": None}, TypeError, "lacks.*tmem_size"),
        ({"launch_sideways": True}, TypeError, "launches it with launch_sideways"),
        ({"other_scratch_size": 64}, NotImplementedError, "scratch memory"),
    ],
)
async def test_a_release_that_launches_in_another_way_is_refused(
    hopper, monkeypatch, change, error, words
):
    """In a `change`, None takes that field away."""
    x, real = await hopper.zeros(4, np.float32), triton.compile

    def later_release(*args):
        compiled = real(*args)
        fields = compiled.metadata._asdict() | change
        fields = {name: value for name, value in fields.items() if change.get(name, True)}
        compiled.metadata = collections.namedtuple("Metadata", fields)(**fields)
        return compiled

    monkeypatch.setattr(triton, "compile", later_release)
    with pytest.raises(error, match=words):
        await hopper.launch(triton.jit(axpy.fn), x, x, 2.0, 3, 64, grid=1)


async def test_a_release_whose_scratch_pointers_come_first_is_refused(hopper, monkeypatch):
    @triton.jit
    def copy(target, source):
        tl.store(target, tl.load(source))

    x, real = await hopper.zeros(4, np.float32), triton.compile

    def later_release(*args):
        compiled = real(*args)
        head, _, body = compiled.asm["ptx"].partition("copy_param_3")
        body = body.replace("_param_0", "_param_2").replace("_param_1", "_param_3")
        compiled.asm["ptx"] = f"{head}copy_param_3{body}"
        return compiled

    monkeypatch.setattr(triton, "compile", later_release)
    with pytest.raises(TypeError, match="two scratch pointers"):
        await hopper.launch(copy, x, x, grid=1)


async def test_the_timeline_and_a_fault_name_the_kernel(tmp_path):
    async def launch(gpu):
        x = await gpu.zeros(64, np.float32)
        await gpu.launch(axpy, x, x, 2.0, 33, 64, grid=1)

    await check_is_named("axpy", launch, tmp_path)


@pytest.mark.quick_starts
def test_no_library_is_imported_that_the_user_has_not():
    program = """
import sys, numpy, trio, trio_gpu
others = {"torch", "cupy", "numba_cuda_mlir"}
from support.hopper import open_hopper
async def main():
    async with open_hopper() as gpu:
        assert not any(map(sys.modules.get, {"triton", *others}))
        from support.triton_kernels import axpy
        x = await gpu.zeros(64, numpy.float32)
        await gpu.run(axpy, x, x, 2.0, 33, 64, grid=1)
trio.run(main)
assert not any(map(sys.modules.get, others))
"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True)
