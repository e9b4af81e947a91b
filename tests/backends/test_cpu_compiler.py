"""The CPU device's kernel compiler on its own: faults, refusals, isolation and saved kernels."""

import ctypes
import os
import struct
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda
from numba.core.errors import TypingError as CoreTypingError
from numba.cuda import cgutils, types
from numba.cuda._internal import cuda_bf16, cuda_fp8
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import intrinsic, overload

from trio_gpu import NoGpuError, open_gpu_executor
from trio_gpu._backends.cpu.native import KernelFault, NativeKernel, compile_kernel
from trio_gpu._backends.cuda import toolkit

I32 = ir.IntType(32)
INTEGERS = types.int64[::1]


def build(kernel, *arguments):
    return compile_kernel(kernel, tuple(map(kernel.typeof_pyval, arguments)))


def pack(argument):
    if not isinstance(argument, np.ndarray):
        return np.asarray(argument).tobytes()
    head = 0, 0, argument.size, argument.itemsize, argument.ctypes.data
    return struct.pack(f"<{5 + 2 * argument.ndim}q", *head, *argument.shape, *argument.strides)


def run(native, *arguments, grid=1, block=1, shared_bytes=0, stop=None):
    parameters = b""
    for packed in map(pack, arguments):
        parameters += bytes(-len(parameters) % min(len(packed), 8)) + packed
    stop = ctypes.c_int() if stop is None else stop
    native.run((grid, 1, 1, block, 1, 1, shared_bytes), parameters, stop)


def python(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def instruction(text):
    @intrinsic
    def operation(context, word):
        def emit(context, builder, signature, words):
            return builder.asm(ir.FunctionType(I32, [I32]), text, "=r,r", words, True)

        return types.int32(types.int32), emit

    return operation


def calling(name, result=I32):
    @intrinsic
    def operation(context, word):
        def emit(context, builder, signature, words):
            kind = ir.FunctionType(result, [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])
            return words[0]

        return word(word), emit

    return operation


@intrinsic
def load_vector(context, array):
    def emit(context, builder, signature, arrays):
        data = context.make_array(signature.args[0])(context, builder, arrays[0]).data
        vector = builder.load(builder.bitcast(data, ir.VectorType(I32, 4).as_pointer()), align=16)
        return builder.extract_element(vector, I32(0))

    return types.int32(array), emit


@intrinsic
def divide(context, a, b):
    return a(a, b), lambda context, builder, signature, values: builder.sdiv(*values)


trap = calling("llvm.trap", ir.VoidType())
TABLE = np.arange(3)


@cuda.jit
def fetch(array, index):
    return array[index]


@cuda.jit
def descend(depth):
    if depth == 0:
        return 0
    return descend(depth - 1) * 3 ^ depth


@cuda.jit
def misbehave(array, how, n):
    if cuda.grid(1) != 6:
        return
    if how == 0:
        array[n] = 1
    elif how == 1:
        array[0] = fetch(array[2:], n)
    elif how == 2:
        cuda.shared.array((2, 3), np.int32)[1, n] = 1
    elif how == 3:
        cuda.shared.array(0, np.int32)[n] = 1
    elif how == 4:
        cuda.local.array(5, np.int32)[n] = 1
    elif how == 5:
        array[0] = cuda.const.array_like(TABLE)[n]
    elif how == 6:
        cuda.atomic.add(array, n, 1)
    elif how == 7:
        cuda.atomic.cas(array, n, 0, 1)
    elif how == 8:
        array[np.uint64(n)] = 1
    elif how == 9:
        array[0] = load_vector(array[n:])
    elif how == 10:
        array[0] = descend(n)
    elif how == 11:
        cuda.syncwarp(n)
    elif how == 12:
        array.flat[n] = 1
    elif how == 13:
        array[0] = cuda.local.array(60_000, np.int64).flat[n]
    else:
        trap(n)


@pytest.fixture(scope="module")
def misbehaving():
    return compile_kernel(misbehave, (INTEGERS, types.int64, types.int64))


@pytest.mark.parametrize(
    ("how", "good", "bad", "message"),
    [
        (0, 7, 8, r"index 8 is out of bounds for axis 0 with size 8 \(test_cpu_compiler.py, line"),
        (0, -8, -9, "index -9 is out of bounds"),
        (1, 5, 6, "index 6 .* size 6"),
        (2, 2, 3, "index 3 .* axis 1 with size 3"),
        (3, 9, 10, "index 10 .* size 10"),
        (4, 4, 5, "index 5 .* size 5"),
        (5, 2, 3, "index 3 .* size 3"),
        (6, -1, 8, "index 8 .* size 8"),
        (7, 7, -9, "index -9 .* size 8"),
        (8, 7, -1, "index -1 .* size 8"),
        (9, 2, 1, "misaligned address"),
        (10, 100, 10**9, "stack overflow"),
        (11, 0b100, 0b011, "lane 2 is not in the mask 0x00000003"),
        (12, 7, 8, "index 8 .* size 8"),
        (12, 0, -1, "index -1 .* size 8"),
        (13, 59_999, 60_000, "index 60000 .* size 60000"),
        (14, None, 0, "trapped"),
    ],
)
def test_a_fault_says_what_and_where(misbehaving, how, good, bad, message):
    memory = np.zeros(12, np.int64)
    launch = {"grid": 3, "block": 4, "shared_bytes": 40}
    with pytest.raises(KernelFault, match=message) as caught:
        run(misbehaving, memory[2:10], how, bad, **launch)
    assert str(caught.value).endswith("in block (1, 0, 0), thread (2, 0, 0)")
    assert not memory.any()
    if good is not None:
        run(misbehaving, memory[2:10], how, good, **launch)


@cuda.jit
def diverge(out, how):
    t = cuda.threadIdx.x
    if t < 40:
        out[t] = cuda.shfl_sync(-1, t, 0)
    elif how == 0:
        cuda.syncthreads()
    elif how == 1:
        cuda.ballot_sync(-1, True)
    elif how == 2:
        cuda.shfl_sync(-2, t, 8)


def test_a_deadlock_is_a_fault_but_lanes_that_have_left_are_not_waited_for():
    out = np.zeros(64, np.int64)
    native = build(diverge, out, 0)
    for how in range(3):
        with pytest.raises(KernelFault, match=r"deadlock.*thread \(32, 0, 0\)"):
            run(native, out, how, block=64)
    run(native, out, 3, block=64)
    assert out[:40].tolist() == [0] * 32 + [32] * 8


@cuda.jit
def desert(out, first, last, spin):
    grid = cuda.cg.this_grid()
    grid.sync()
    cuda.atomic.exch(out, 0, 1)
    while spin:
        grid.sync()
    if not first <= cuda.grid(1) < last:
        grid.sync()
        out[cuda.blockIdx.x] = 1


@pytest.fixture(scope="module")
def deserting():
    native = compile_kernel(desert, (INTEGERS, types.int64, types.int64, types.int64))
    return NativeKernel.from_bytes(native.to_bytes())


@pytest.mark.parametrize(("first", "last"), [(0, 40), (40, 80), (80, 120), (40, 41)])
def test_a_grid_sync_that_would_hang_a_gpu_is_a_fault(deserting, first, last):
    with pytest.raises(KernelFault, match=r"deadlock: the grid's sync\(\)"):
        run(deserting, np.zeros(3, np.int64), first, last, 0, grid=3, block=40)


def test_a_cooperative_launch_names_the_block_at_fault_and_can_be_stopped(deserting):
    with pytest.raises(KernelFault, match=r"index 2 is out of bounds.*block \(2, 0, 0\)"):
        run(deserting, np.zeros(2, np.int64), 0, 0, 0, grid=3, block=40)
    flags, stop = np.zeros(3, np.int64), ctypes.c_int()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, deserting, flags, 0, 0, 1, grid=3, block=40, stop=stop)
        while not flags[0] and not job.done():
            os.sched_yield()
        assert not job.done()
        stop.value = 1
        job.result()


@pytest.mark.parametrize(
    ("most", "block", "shared_bytes"),
    [(512, 1, 0), (32, 1024, 0), (336, 65, 0), (16, 1, 227 << 10)],
)
def test_how_many_blocks_can_be_resident(deserting, most, block, shared_bytes):
    out = np.zeros(most, np.int64)
    run(deserting, out, 0, 0, 0, grid=most, block=block, shared_bytes=shared_bytes)
    assert out.all()
    with pytest.raises(ValueError, match="shape"):
        run(deserting, out, 0, 0, 0, grid=most + 1, block=block, shared_bytes=shared_bytes)


@intrinsic
def through_the_stack(context, n):
    """Like numba's calls of its float16 functions, it makes its slot wherever it is called."""

    def emit(context, builder, signature, values):
        slot = builder.alloca(values[0].type)
        # This store is volatile here, so the slot cannot be optimized away.
        kind = ir.FunctionType(ir.VoidType(), [slot.type, values[0].type])
        builder.asm(kind, "st.global.wt.b64 [$0], $1;", "l,l", [slot, values[0]], True)
        return builder.load(slot)

    return n(n), emit


def test_a_stack_slot_in_a_loop_is_made_once():
    @cuda.jit
    def total(out, count):
        for _ in range(count):
            out[0] += through_the_stack(count) // count

    out = np.zeros(1, np.int64)
    run(build(total, out, 0), out, 1_000_000)
    assert out[0] == 1_000_000


def test_activemask_follows_branches_and_reconverges():
    @cuda.jit
    def masks(out):
        t = cuda.threadIdx.x
        if t % 2:
            out[0, t] = cuda.activemask()
        out[1, t] = cuda.activemask()

    out = np.zeros((2, 40), np.uint32)
    run(build(masks, out), out, block=40)
    assert out[0].tolist() == [0, 0xAAAAAAAA] * 16 + [0, 0xAA] * 4
    assert out[1].tolist() == [0xFFFFFFFF] * 32 + [0xFF] * 8


def test_an_exception_in_a_debug_kernel_is_the_cause():
    @cuda.jit(debug=True, opt=False)
    def picky(values):
        i = cuda.grid(1)
        if values[i] < 0:
            raise ValueError("negative", 7)
        values[i] = 6 // values[i]

    native = compile_kernel(picky, (INTEGERS,))
    run(native, np.array([1, 2, 3, 6]), grid=2, block=2)
    with pytest.raises(KernelFault, match=r"ValueError.*block \(1, 0, 0\)") as caught:
        run(native, np.array([1, 2, -3, 6]), grid=2, block=2)
    cause = caught.value.__cause__
    assert type(cause) is ValueError
    assert cause.args[0].endswith("tid=[0, 0, 0] ctaid=[0, 0, 1]: negative")
    assert cause.args[1] == 7
    with pytest.raises(KernelFault) as caught:
        run(native, np.array([0]))
    assert type(caught.value.__cause__) is ZeroDivisionError
    with pytest.raises(KernelFault, match="out of bounds"):
        run(native, np.array([1]), block=2)
    with pytest.raises(ValueError, match="debug=True"):
        native.to_bytes()


def test_what_llvm_leaves_undefined_is_as_on_a_gpu(capfd):
    @cuda.jit
    def extremes(out, lowest, zero, huge):
        out[0], out[1] = divide(5, zero), divide(lowest, zero - 1)
        out[2], out[3] = 1 << zero + 64, lowest >> zero + 64
        out[4], out[5] = np.int32(huge), np.uint32(-huge)
        out[6] = cuda.shared.array(1, np.uint8)[0]
        print("thread", cuda.threadIdx, zero, 1.5, zero == 0)

    arguments = np.zeros(7, np.int64), -(2**63), 0, 1e30
    run(build(extremes, *arguments), *arguments)
    assert arguments[0].tolist() == [-1, -(2**63), 0, -1, 2**31 - 1, 0, 0xCD]
    assert capfd.readouterr().out == "thread (0, 0, 0) 0 1.500000 True\n"


@cuda.jit
def endless(flags, how):
    cuda.atomic.exch(flags, 0, 1)
    while how == 0:
        pass
    while how == 1:
        cuda.syncthreads()
    while how == 2:
        cuda.syncwarp()
    while how == 3:
        cuda.nanosleep(1000)


def test_a_running_kernel_leaves_the_gil_free_and_can_be_stopped():
    native = compile_kernel(endless, (INTEGERS, types.int64))
    with ThreadPoolExecutor(1) as pool:
        for how in range(5):  # the last has no loop, but an all but endless grid
            flags, stop = np.zeros(1, np.int64), ctypes.c_int()
            job = pool.submit(run, native, flags, how, grid=2**31 - 1, block=64, stop=stop)
            while not flags[0] and not job.done():
                os.sched_yield()
            assert not job.done()
            stop.value = 1
            job.result()


@cuda.jit(launch_bounds=256)
def tally(counts, sums, seed):
    ring = cuda.shared.array(256, np.int64)
    t = cuda.threadIdx.x
    ring[t] = seed + t
    cuda.syncthreads()
    cuda.atomic.add(counts, 0, 1)
    cuda.atomic.add(sums, seed, ring[255 - t] - (255 - t))


@pytest.fixture(scope="module")
def tallying():
    return compile_kernel(tally, (INTEGERS, types.float64[::1], types.int64))


def test_launches_side_by_side_share_atomics_and_nothing_else(tallying):
    counts, sums = np.zeros(1, np.int64), np.zeros(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: run(tallying, counts, sums, n, grid=1000, block=256), range(4)))
    assert counts[0] == 4 * 256_000
    assert sums.tolist() == [n * 256_000 for n in range(4)]


def test_parameters_and_shapes_that_would_corrupt_memory_are_refused(tallying):
    with pytest.raises(ValueError, match="120 bytes of parameters, not 8"):
        run(tallying, 1)
    with pytest.raises(ValueError, match="shape"):
        run(tallying, np.zeros(1, np.int64), np.zeros(1), 0, block=1025)


def test_a_saved_kernel_runs_in_a_process_that_never_compiles(tallying, tmp_path):
    (tmp_path / "kernel").write_bytes(tallying.to_bytes())
    output = python(f"""
        import ctypes, pathlib, struct, sys
        from trio_gpu._backends.cpu.native import NativeKernel

        native = NativeKernel.from_bytes(pathlib.Path({str(tmp_path / "kernel")!r}).read_bytes())
        count, total = ctypes.c_int64(), ctypes.c_double()
        arrays = [struct.pack("7q", 0, 0, 1, 8, ctypes.addressof(x), 1, 8) for x in (count, total)]
        native.run((2, 1, 1, 256, 1, 1, 0), b"".join(arrays) + bytes(8), ctypes.c_int())
        compiler = "trio_gpu._backends.cpu.native._frontend" in sys.modules
        print(count.value, native.static_shared_bytes, native.max_threads, compiler)
    """)
    assert output == "512 2048 256 False\n"


def applying(function, **options):
    @cuda.jit(**options)
    def kernel(values):
        values[0] = function(np.int32(values[0]))

    return kernel


@cuda.jit
def eighth(n):
    return np.float32(cuda_fp8.fp8_e4m3(np.float32(n)))


@cuda.jit
def pair(n):
    return cuda_bf16.nv_bfloat162(types.bfloat16(n), types.bfloat16(n)).x


class Foreign:
    @property
    def __cuda_array_interface__(self):
        return {"shape": (4,), "typestr": "<i8", "data": (4096, False), "version": 3}


FOREIGN = Foreign()


@cuda.jit
def captured(n):
    return FOREIGN[n]


@cuda.jit
def inverse_erf(n):
    return cuda.libdevice.erfinv(np.float64(n))


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (applying(eighth), "float8"),
        (applying(pair), "nv_bfloat162"),
        (applying(cuda.jit(lambda n: np.zeros(n)[0])), "allocate memory"),
        (applying(cuda.jit(lambda n: TABLE.copy()[n])), "allocate memory"),
        (applying(cuda.jit(lambda n: [1, n][n])), "allocate memory"),
        (applying(captured), "device arrays captured as globals"),
        (applying(inverse_erf), "cuda.libdevice.erfinv"),
        (applying(abs, link=["library.cu"]), "linked files"),
        (applying(cuda.declare_device("getpid", "int32(int32)")), "external function 'getpid'"),
        (applying(instruction("bfind.u32 $0, $1;")), "PTX instruction 'bfind.u32 $0, $1'"),
        (applying(instruction("prmt.b32 $0, $1;")), "PTX instruction 'prmt.b32 $0, $1'"),
        (applying(instruction("mov.u32 $0, %smid;")), "%smid"),
        (applying(instruction("{ .reg .b32 t; mov.b32 $0, $1; }")), "inline PTX '{ .reg"),
        (applying(calling("llvm.nvvm.read.ptx.sreg.clock")), "llvm.nvvm.read.ptx.sreg.clock"),
        (applying(calling("llvm.nvvm.prmt")), "llvm.nvvm.prmt"),
        (applying(calling("llvm.no.such.thing")), "llvm.no.such.thing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_a_gpu_can_do_is_refused_by_name(kernel, name):
    with pytest.raises(NotImplementedError, match="CPU device does not support") as caught:
        compile_kernel(kernel, (INTEGERS,))
    assert name in str(caught.value)


async def test_a_captured_array_of_the_cpu_device_is_refused_by_name():
    async with open_gpu_executor("cpu") as gpu:
        table = await gpu.zeros(1, np.int64)
        tables = (1, (table,))

        def read(values):
            values[0] = table[0]

        def write(values):
            table[0] = values[0]

        def read_from_a_tuple(values):
            values[0] = tables[1][0][0]

        for function in read, write, read_from_a_tuple:
            with pytest.raises(NotImplementedError, match="device arrays captured"):
                await gpu.prepare(cuda.jit(function), table)


@pytest.mark.quick_starts
def test_returning_a_view_needs_numbas_memory_runtime_as_on_a_gpu():
    output = python("""
        import ctypes, struct
        import numpy as np
        from numba import cuda
        from numba.cuda import config, types
        from trio_gpu._backends.cpu.native import compile_kernel

        tail = cuda.jit(lambda values: values[1:])

        @cuda.jit
        def viewing(values):
            tail(values)[0] = 7

        @cuda.jit
        def allocating(values):
            values[0] = np.zeros(values[0])[0]

        values = np.zeros(2, np.int64)
        parameters = struct.pack("7q", 0, 0, 2, 8, values.ctypes.data, 2, 8)
        for config.CUDA_ENABLE_NRT, kernel in (False, viewing), (True, viewing), (True, allocating):
            try:
                native = compile_kernel(kernel, (types.int64[::1],))
                native.run((1, 1, 1, 1, 1, 1, 0), parameters, ctypes.c_int())
                print(values)
            except Exception as error:
                print(type(error).__name__, "allocate memory" in str(error))
    """)
    assert output.splitlines() == ["TypingError False", "[0 7]", "NotImplementedError True"]


def test_what_a_gpu_would_not_compile_is_refused():
    @cuda.jit
    def huge_local(values):
        values[0] = cuda.local.array(100_000, np.int64)[values[0]]

    @cuda.jit
    def huge_shared(values):
        values[0] = cuda.shared.array(100_000, np.int64)[values[0]]

    with pytest.raises(ValueError, match="local arrays take 800000 bytes"):
        compile_kernel(huge_local, (INTEGERS,))
    with pytest.raises(ValueError, match="shared arrays"):
        compile_kernel(huge_shared, (INTEGERS,))
    with pytest.raises((TypingError, CoreTypingError)):
        compile_kernel(huge_local, (types.int64,))
    with pytest.raises(TypeError, match="device function"):
        compile_kernel(cuda.jit(device=True)(lambda: None), ())


@pytest.fixture
def cuda_compiler(monkeypatch):
    try:
        toolkit.version()
    except NoGpuError:
        pytest.skip("needs the CUDA toolkit")
    # Device functions ask which GPU they are for.
    device = type("Device", (), {"compute_capability": (9, 0)})
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)


def test_a_device_function_keeps_the_signature_that_it_declared(cuda_compiler):
    low_byte = cuda.jit("int64(uint8)", device=True)(lambda n: n)
    values = np.array([0x1234])
    run(build(applying(low_byte), values), values)
    assert values[0] == 0x34


def test_compiling_for_a_gpu_and_for_the_cpu_do_not_mix(cuda_compiler):
    def last(array, n):
        raise NotImplementedError

    @overload(last)
    def _(array, n):
        return lambda array, n: array[n - 1]

    inner = cuda.jit(lambda array, n: array[n] + last(array, n))

    @cuda.jit
    def kernel(array, n):
        array[0] = inner(array, n)

    def for_gpu():
        ptx, _ = cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))
        assert "scheduler" not in ptx
        assert "bounds" not in ptx

    def for_cpu():
        native = compile_kernel(kernel, signature)
        array = np.array([1, 2, 3])
        integer = np.dtype(signature[1].name).type
        run(native, array, integer(2))
        assert array[0] == 5
        for n in 3, -3:
            with pytest.raises(KernelFault, match="out of bounds"):
                run(native, array, integer(n))

    signature = INTEGERS, types.int64
    for_cpu()
    assert not kernel.overloads
    assert not inner.overloads
    for_gpu()
    signature = types.int64[:], types.int64
    for_gpu()
    overloads = dict(inner.overloads)
    for_cpu()
    assert inner.overloads == overloads
    signature = INTEGERS, types.int32
    with ThreadPoolExecutor(4) as pool:
        for job in [pool.submit(function) for function in (for_cpu, for_gpu) * 2]:
            job.result()


def test_neither_the_toolkits_compilers_nor_a_driver_are_needed():
    output = python("""
        import ctypes, struct
        from cuda import pathfinder

        load = pathfinder.load_nvidia_dynamic_lib

        def missing(name="", *args, **kwargs):
            if name == "cudart":  # numba.cuda cannot be imported without it
                return load(name)
            raise pathfinder.DynamicLibNotFoundError(name)

        def forbidden(*args):
            print("CUDA was initialized")

        pathfinder.load_nvidia_dynamic_lib = missing
        from cuda.bindings import driver
        driver.cuInit = forbidden

        import math
        import numpy as np
        from numba import cuda
        from numba.cuda import types
        from trio_gpu._backends.cpu.native import compile_kernel

        @cuda.jit
        def root(x):
            return math.sqrt(x)

        @cuda.jit
        def kernel(out):
            shared, local = cuda.shared.array(1, np.float64), cuda.local.array(1, np.float64)
            shared[0] = local[0] = root(cuda.warpsize * 2)
            out[0] = shared[0] + local[0]

        out = np.zeros(1)
        parameters = struct.pack("7q", 0, 0, 1, 8, out.ctypes.data, 1, 8)
        native = compile_kernel(kernel, (types.float64[::1],))
        native.run((1, 1, 1, 1, 1, 1, 0), parameters, ctypes.c_int())
        loaded = open("/proc/self/maps").read()
        names = "libnvvm", "libnvJitLink", "libnvrtc"
        print(out[0], [name for name in names if name in loaded])
    """)
    assert output == "16.0 []\n"
