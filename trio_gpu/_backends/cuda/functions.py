"""Making a loaded kernel ready, so that no launch of it has anything slow left to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from cuda.bindings import driver as cu

from ..._errors import GpuMemoryError
from ..interface import Function
from ..records import LaunchConfig
from .driver import Context, DriverError

_ATTRIBUTE = cu.CUfunction_attribute


class CudaFunction(Function):
    def __init__(
        self, context: Context, name: str, function: Any, cooperative: bool, library: Any = None
    ) -> None:
        """From a `CUfunction`, and its `CUlibrary` if we loaded that. Exclusive."""
        self._context, self.name, self.cooperative = context, name, cooperative
        self._function, self._library = function, library
        self._call = partial(context.call, making=f"the code of {name}")
        self._call(cu.cuFuncLoad, function)
        most_shared = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        most_shared -= self._get("SHARED_SIZE_BYTES")
        super().__init__(int(function), self._get("MAX_THREADS_PER_BLOCK"), most_shared)
        self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", most_shared)
        self._reserve_local_memory(self._get("LOCAL_SIZE_BYTES"))

    def _get(self, attribute: str) -> int:
        which = getattr(_ATTRIBUTE, f"CU_FUNC_ATTRIBUTE_{attribute}")
        return int(self._call(cu.cuFuncGetAttribute, which, self._function))

    def _set(self, attribute: str, value: int) -> None:
        which = getattr(_ATTRIBUTE, f"CU_FUNC_ATTRIBUTE_{attribute}")
        self._call(cu.cuFuncSetAttribute, self._function, which, value)

    def prefer_shared(self, percent: int) -> None:
        """How much of a multiprocessor's fast memory is to be shared memory, rather than cache."""
        self._set("PREFERRED_SHARED_MEMORY_CARVEOUT", percent)

    def required_cluster(self) -> tuple[int, ...]:
        return tuple(self._get(f"REQUIRED_CLUSTER_{axis}") for axis in ("WIDTH", "HEIGHT", "DEPTH"))

    def global_address(self, symbol: str) -> int | None:
        """None if it has no such global, as when the linker has dropped one that nothing uses."""
        try:
            return int(self._call(cu.cuLibraryGetGlobal, self._library, symbol.encode())[0])
        except DriverError as error:
            if error.result != cu.CUresult.CUDA_ERROR_NOT_FOUND:
                raise
            return None

    def _reserve_local_memory(self, nbytes: int) -> None:
        """Reserve local memory now, or a launch would do so and wait for the whole GPU."""
        context, stack = self._context, cu.CUlimit.CU_LIMIT_STACK_SIZE
        if nbytes <= context.call(cu.cuCtxGetLimit, stack):
            return
        try:
            context.call(cu.cuCtxSetLimit, stack, nbytes, making=f"{self.name}'s local arrays")
        except (DriverError, GpuMemoryError) as error:
            threads = context.attribute("MAX_THREADS_PER_MULTIPROCESSOR")
            threads *= context.attribute("MULTIPROCESSOR_COUNT")
            capacity = context.call(cu.cuMemGetInfo)[1]
            if isinstance(error, GpuMemoryError) and nbytes * threads < capacity:
                raise
            raise ValueError(
                f"{self.name} needs {nbytes} bytes of local memory a thread, more than the "
                "device can give: use smaller local arrays"
            ) from error

    def parameters(self) -> list[tuple[int, int]]:
        """The offset and size of each parameter. We ask until the driver refuses an index."""
        places: list[tuple[int, int]] = []
        while True:
            try:
                offset, size = self._call(cu.cuFuncGetParamInfo, self.handle, len(places))
            except DriverError as error:
                if error.result != cu.CUresult.CUDA_ERROR_INVALID_VALUE:
                    raise
                return places
            places.append((offset, size))

    def check_parameters(self, places: Sequence[tuple[int, int]]) -> None:
        """Refuse it unless its parameters have these offsets and sizes, or it would get garbage."""
        for index, (found, place) in enumerate(zip_longest(self.parameters(), places)):
            if found != place:
                raise TypeError(
                    f"parameter {index} of {self.name} has the offset and size {found}, where "
                    f"its arguments would give it {place}"
                )

    def fits(self, config: LaunchConfig) -> bool:
        if not self.cooperative:
            return True
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        threads = math.prod(config.block)
        each = int(self._context.call(occupancy, self.handle, threads, config.shared_bytes))
        return math.prod(config.grid) <= each * self._context.attribute("MULTIPROCESSOR_COUNT")


def of_kernel(
    context: Context, name: str, kernel: Any, cooperative: bool, library: Any = None
) -> CudaFunction:
    """From a `CUkernel`. Exclusive."""
    function = context.call(cu.cuKernelGetFunction, kernel, making=f"the code of {name}")
    return CudaFunction(context, name, function, cooperative, library)


def of_cubin(
    context: Context, name: str, cubin: bytes, entry: str, cooperative: bool
) -> CudaFunction:
    """Exclusive."""
    call = partial(context.call, making=f"the code of {name}")
    library = call(cu.cuLibraryLoadData, cubin, [], [], 0, [], [], 0)
    kernel = call(cu.cuLibraryGetKernel, library, entry.encode())
    return of_kernel(context, name, kernel, cooperative, library)
