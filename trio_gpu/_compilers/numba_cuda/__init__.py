"""numba-cuda's `@cuda.jit` kernels. This package and the CPU device's compiler hold all our use
of its private API.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from numba import cuda

from ..._arrays.mistakes import check_awaited
from ..._backends.records import LaunchConfig
from ..._core.device_state import DeviceState
from ..interface import Adapted, Kernel, LaunchContext, Load
from ..releases import ReleaseCheck
from . import abi


class NumbaKernel(Kernel):
    release_check = ReleaseCheck("numba_cuda")

    def __init__(self, device: DeviceState, dispatcher: Any) -> None:
        if not isinstance(dispatcher, cuda.dispatcher.CUDADispatcher):
            check_awaited(dispatcher, "the kernel")
            raise TypeError(
                f"{dispatcher!r} is not a kernel: pass a `@cuda.jit` or `@triton.jit` function, "
                "without [grid, block], or a `cupy.RawKernel`, or a `Kernel` of cuda.core"
            )
        if dispatcher.targetoptions.get("device"):
            raise TypeError(f"{dispatcher.__name__} is a device function: call it from a kernel")
        super().__init__(device, dispatcher.__name__)
        self._dispatcher = dispatcher
        self._forget_on_recompile(dispatcher)
        if dispatcher.targetoptions.get("extensions"):
            self.adapt = self._apply_extensions

    def signature(self, descriptions: Sequence[Hashable]) -> Hashable:
        return tuple(map(abi.kind_of, descriptions))

    def check_signature(self, signature: Any) -> None:
        abi.Signature(self._dispatcher, signature)

    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        if config is None:
            return self._compile_for_device(signature), False
        from . import launch_config

        launch = launch_config.configured(self._dispatcher, config)
        load = launch_config.during(launch, partial(self._compile_for_device, signature))
        if launch.pre_launch_callbacks:
            raise NotImplementedError(
                f"compiling {self.name} registered pre-launch callbacks, which trio_gpu does not "
                "call: launch it by hand, as `kernel[grid, block, gpu.stream](...)`"
            )
        return load, bool(launch._kernel_launch_config_sensitive)

    def _compile_for_device(self, signature: Any) -> Load:
        # Imported late: each needs its own device's libraries.
        if self.device.info.kind == "cuda":
            from . import for_cuda

            return for_cuda.compile_kernel(self.device.backend, self._dispatcher, signature)
        from . import for_cpu

        return for_cpu.compile_kernel(self.device.backend, self._dispatcher, signature)

    def _apply_extensions(self, args: Sequence[Any], context: LaunchContext) -> Sequence[Any]:
        return [self._extend(argument, context) for argument in args]

    def _extend(self, argument: Any, context: LaunchContext) -> Any:
        """As numba does: the kernel is compiled for the type that the argument had at first."""
        try:
            declared = passed = self._dispatcher.typeof_pyval(argument)
        except Exception:
            # numba knows only the arrays that are on a GPU, and the CPU device has others.
            declared = passed = abi.numba_type(abi.kind_of(context.describe(argument)))
        result, stream, afterwards = argument, context.numba_stream(), context.afterwards()
        for extension in reversed(self._dispatcher.extensions):
            passed, result = extension.prepare_args(passed, result, stream=stream, retr=afterwards)
        if isinstance(result, tuple) and isinstance(passed, cuda.types.BaseTuple):
            result = tuple(self._extend(item, context) for item in result)
        elif result is argument and passed == declared:
            return argument
        return Adapted((declared, passed), result)
