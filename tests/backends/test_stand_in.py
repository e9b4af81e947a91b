"""The stand-in driver itself. Other tests prove nothing if it lets mistakes pass."""

import ctypes
import os

import pytest
from cuda.bindings import driver as cu
from cuda.core import Program, ProgramOptions
from support.cards import H100, T4, on_cards, run_in_child
from support.driver import DEFAULT_STREAM

on_two_cards = on_cards(T4, H100)

SOURCE = """
extern "C" __global__ void swap(int *array, char step) {
    __shared__ int kept[256];
    kept[threadIdx.x] = array[threadIdx.x];
    __syncthreads();
    array[threadIdx.x] = kept[threadIdx.x ^ step];
}
"""
BLOCKING, NON_BLOCKING = 0, 1


def call(function, *args):
    result, *values = function(*args)
    assert not result, result.name
    return values[0] if values else None


def error_of(function, *args):
    return function(*args)[0].name.removeprefix("CUDA_ERROR_")


def kernel_for(card):
    cubin = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{card.architecture}")).compile("cubin")
    library = call(cu.cuLibraryLoadData, bytes(cubin.code), [], [], 0, [], [], 0)
    return call(cu.cuLibraryGetKernel, library, b"swap")


def launch(function, stream=0, threads=256, shared_bytes=0):
    parameters = (5, 6), (ctypes.c_void_p, ctypes.c_byte)
    shape = 1, 1, 1, threads, 1, 1
    return error_of(cu.cuLaunchKernel, function, *shape, shared_bytes, stream, parameters, 0)


@pytest.fixture
def first_card(driver):
    with driver.current(0):
        yield


@on_two_cards
@pytest.mark.parametrize(("index", "card", "other"), [(0, T4, H100), (1, H100, T4)])
def test_a_launch_must_suit_the_card(driver, index, card, other):
    most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    room = card.shared_bytes - 1024
    with driver.current(index):
        assert error_of(cu.cuKernelGetFunction, kernel_for(other)) == "NO_BINARY_FOR_GPU"
        function = call(cu.cuKernelGetFunction, kernel_for(card))
        assert launch(function, threads=1025) == "INVALID_VALUE"
        assert launch(function, shared_bytes=(47 << 10) + 1) == "INVALID_VALUE"
        assert error_of(cu.cuFuncSetAttribute, function, most, room + 1) == "INVALID_VALUE"
        call(cu.cuFuncSetAttribute, function, most, room)
        assert launch(function, shared_bytes=room) == "CUDA_SUCCESS"
    [launched] = driver.launches
    assert (launched.card, launched.parameters) == (index, [b"\5" + bytes(7), b"\6"])


@on_two_cards
def test_handles_belong_to_their_context(driver):
    with driver.current(0):
        function = call(cu.cuKernelGetFunction, kernel_for(T4))
        stream, event = call(cu.cuStreamCreate, 0), call(cu.cuEventCreate, 0)
    assert error_of(cu.cuMemAlloc, 1) == launch(function) == "INVALID_CONTEXT"
    with driver.current(1):
        assert launch(function) == launch(kernel_for(H100), stream) == "INVALID_HANDLE"
        assert error_of(cu.cuEventRecord, event, 0) == "INVALID_HANDLE"
    with driver.current(0):
        call(cu.cuStreamDestroy, stream)
        assert launch(function, stream) == "INVALID_HANDLE"


@on_two_cards
def test_memory_has_bounds(first_card):
    available = call(cu.cuMemGetInfo)
    address = int(call(cu.cuMemAlloc, available))
    assert error_of(cu.cuMemAlloc, 1) == "OUT_OF_MEMORY"
    assert error_of(cu.cuMemsetD8Async, address + available - 1, 0, 2, 0) == "INVALID_VALUE"
    assert error_of(cu.cuMemsetD32Async, address + 2, 0, 1, 0) == "INVALID_VALUE"
    assert error_of(cu.cuMemFreeHost, address) == "INVALID_VALUE"
    call(cu.cuMemFree, address)
    assert error_of(cu.cuMemFree, address) == "INVALID_VALUE"
    assert call(cu.cuMemGetInfo) == available


@on_two_cards
def test_a_call_that_it_lacks_fails_and_is_logged(first_card, driver):
    assert error_of(cu.cuMemAllocPitch, 4, 4, 4) == "NOT_SUPPORTED"
    assert driver.refusals == ["cuMemAllocPitch: the stand-in lacks this call"]


@on_two_cards
@pytest.mark.parametrize("flags", [BLOCKING, NON_BLOCKING])
@pytest.mark.parametrize("default_first", [True, False])
def test_the_default_stream_takes_turns_only_with_blocking_streams(
    first_card, driver, flags, default_first
):
    streams = DEFAULT_STREAM, int(call(cu.cuStreamCreate, flags))
    earlier, later = streams if default_first else streams[::-1]
    address, event = call(cu.cuMemAlloc, 1), call(cu.cuEventCreate, 0)
    with driver.stall(earlier):
        call(cu.cuMemsetD8Async, address, 1, 1, earlier)
        call(cu.cuMemsetD8Async, address, 2, 1, later)
        call(cu.cuEventRecord, event, later)
        assert error_of(cu.cuStreamQuery, earlier) == "NOT_READY"
        if flags == BLOCKING:
            assert error_of(cu.cuEventQuery, event) == "NOT_READY"
        else:
            call(cu.cuEventSynchronize, event)
    call(cu.cuCtxSynchronize)
    assert driver.peek(address, 1) == (b"\2" if flags == BLOCKING else b"\1")


@on_two_cards
def test_a_wait_is_for_the_record_that_the_event_had_then(first_card, driver):
    stalled, waiting, idle = (call(cu.cuStreamCreate, NON_BLOCKING) for _ in range(3))
    address, event = call(cu.cuMemAlloc, 1), call(cu.cuEventCreate, 0)
    with driver.stall(stalled):
        call(cu.cuMemsetD8Async, address, 1, 1, stalled)
        call(cu.cuEventRecord, event, stalled)
        call(cu.cuStreamWaitEvent, waiting, event, 0)
        call(cu.cuMemsetD8Async, address, 2, 1, waiting)
        call(cu.cuEventRecord, event, idle)
        call(cu.cuEventSynchronize, event)
        assert error_of(cu.cuStreamQuery, waiting) == "NOT_READY"
    call(cu.cuCtxSynchronize)
    assert driver.peek(address, 1) == b"\2"


def test_a_failure_in_the_child_fails_the_test(request):
    """This runs twice. The parent's half sends it to the child, where it fails."""
    if "STAND_IN_CARDS" in os.environ:
        assert error_of(cu.cuMemAllocPitch, 4, 4, 4) == "no error"
    with pytest.raises(pytest.fail.Exception, match=r"(?s)NOT_SUPPORTED.*refused cuMemAllocPitch"):
        run_in_child(request.node, (T4, H100))
