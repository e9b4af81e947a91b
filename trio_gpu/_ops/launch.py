"""From a call's kernel and arguments to its `Binding` and values, compiling if need be."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from numpy import ndarray

from .._arrays import imports
from .._arrays.device_array import DeviceArray
from .._backends.records import LaunchConfig
from .._compilers import kernel_for
from .._core.commands import CommandBuffer
from .._core.plan import LaunchPlan
from .._runtime import growth
from .._runtime.errors import NotReady
from .._runtime.queueing import OpQueue
from .arguments import INT64, PLAIN, Splitter
from .binding import Binding, Operand
from .config import Request, as_key, fit, parse_request
from .form import Form

_MOST_BINDINGS = 8192


class Cold(NamedTuple):
    """In place of a binding, for a kernel that has yet to be compiled or loaded."""

    form: Form
    request: Request
    awaited: bool

    @property
    def is_adapted(self) -> bool:
        return self.form.kernel.adapt is not None

    def encode(self, *op: object) -> NoReturn:
        raise NotReady(
            f"{self.form.kernel.name} has not been compiled and loaded for such arguments: "
            f"{_how_to_prepare(self.form, self.request.config)} first, or use "
            "`await gpu.launch(...)`"
        )


class Variants:
    """In place of a binding, for a kernel that is compiled for its values: one for each variant."""

    is_adapted = False

    def __init__(self, form: Form, request: Request, awaited: bool) -> None:
        assert form.variant is not None
        self._form, self._request, self._awaited = form, request, awaited
        self._variant = form.variant
        self._bindings: dict[Hashable, Binding] = {}

    def select(self, values: Sequence[Any]) -> Binding | Cold:
        variant = self._variant(values)
        if (known := self._bindings.get(variant)) is not None:
            return known
        binding = _bind_form(self._form.specialized(variant), self._request, self._awaited)
        if isinstance(binding, Binding):
            self._bindings[variant] = binding
        return binding

    def encode(self, queue: OpQueue, buffer: CommandBuffer, operand: Operand) -> None:
        self.select(operand[0]).encode(queue, buffer, operand)


Bound = Binding | Cold | Variants


def _how_to_prepare(form: Form, config: LaunchConfig) -> str:
    by_config = form.kernel.key(form.signature, config) != form.kernel.key(form.signature, None)
    shape = f" with this `grid` and `block`, which are {config.grid} and {config.block},"
    return "`await gpu.prepare(kernel, *args)`" + shape * by_config


def bind(
    queue: OpQueue,
    kernel: Any,
    args: Sequence[Any],
    grid: Any,
    block: Any,
    shared_bytes: Any,
    awaited: bool,
) -> tuple[Bound, Sequence[Any]]:
    """Returns the binding and the values. `awaited` makes it a `run`."""
    device = queue.device
    if not type(grid) is type(block) is type(shared_bytes) is int:
        grid, block, shared_bytes = as_key(grid, block, shared_bytes)
    call = kernel, awaited, grid, block, shared_bytes
    # The commonest arguments are described here, as a `Splitter` would describe them.
    key: tuple[Hashable, ...] = call
    values = args
    for value in args:
        cls: Any = type(value)
        if cls is ndarray:
            key += ((value.shape, value.dtype, value.flags.num),)
        elif cls is DeviceArray and value._device is device:
            key += (value._layout,)
        elif cls in PLAIN or (cls is int and -INT64 <= value < INT64):
            key += (cls,)
        elif (borrowed := imports.borrow_from_library(device, value)) is not None:
            if borrowed.address % borrowed.layout.dtype.alignment:
                break  # its layout may have a binding, but says nothing of its address
            place = len(key) - len(call)
            values = (*values[:place], borrowed, *values[place + 1 :])
            key += (borrowed.layout,)
        elif value is None or cls is str:
            key += (cls,)
        else:
            break
    else:
        try:
            return device.bindings[key], values
        except (KeyError, TypeError):
            pass
    return _split_and_bind(queue, call, args)


def _split_and_bind(
    queue: OpQueue, call: tuple[Any, ...], args: Sequence[Any]
) -> tuple[Bound, Sequence[Any]]:
    bindings, kernel = queue.device.bindings, kernel_for(queue.device, call[0])
    splitter = Splitter(queue, kernel)
    descriptions = splitter.split(args)
    # A kernel that adapts its arguments must come this way every time.
    key = call + descriptions if kernel.adapt is None else (call, descriptions)
    if (binding := bindings.get(key)) is not None:
        return binding, splitter.values
    with kernel.release_check:
        form = Form(kernel, descriptions)
    request, awaited = parse_request(kernel, *call[2:]), call[1]
    if form.has_host_arrays and not awaited:
        raise TypeError(
            "launch takes arrays on the device, and this one is on the host: use "
            "`gpu.run`, which copies it up and back, or `gpu.to_device` first"
        )
    binding = (_bind_form if form.variant is None else Variants)(form, request, awaited)
    if not isinstance(binding, Cold):
        if len(bindings) >= _MOST_BINDINGS:
            bindings.clear()
        bindings[key] = binding
    return binding, splitter.values


def _bind_form(form: Form, request: Request, awaited: bool) -> Binding | Cold:
    if (plan := form.kernel.find(form.signature, request.config)) is not None:
        return _binding(form, request, plan, awaited)
    # Otherwise `launch_nowait` would ask for a `prepare` that cannot succeed. Once is enough, since
    # thousands of tasks may meet one cold kernel in a round.
    if form.signature not in form.kernel.checked:
        with form.kernel.release_check:
            form.kernel.check_signature(form.signature)
        form.kernel.checked.add(form.signature)
    return Cold(form, request, awaited)


def _binding(form: Form, request: Request, plan: LaunchPlan, awaited: bool) -> Binding:
    config = fit(request, plan, form.layouts, form.signature in form.kernel.sensitive)
    return Binding(form, config, plan, awaited)


async def warm(queue: OpQueue, binding: Bound, values: Sequence[Any] = ()) -> Binding:
    """The values matter only to a kernel that has variants, and none of our own has."""
    if isinstance(binding, Variants):
        binding = binding.select(values)
    if isinstance(binding, Binding):
        return binding
    form, request, awaited = binding
    return _binding(form, request, await _load(queue, form, request.config), awaited)


async def _load(queue: OpQueue, form: Form, config: LaunchConfig) -> LaunchPlan:
    """However many tasks want a cold kernel, it is compiled once and loaded once."""
    device, workers = queue.device, queue.resources.workers
    kernel, signature = form.kernel, form.signature
    for stage, done, exclusive in (
        (kernel.compile, kernel.compiled, False),
        (kernel.load, kernel.plans, True),
    ):
        if kernel.find(signature, config) or kernel.key(signature, config) in done:
            continue
        if device.would_deadlock():
            raise RuntimeError(
                f"{kernel.name} is not loaded yet for such arguments, and loading it would "
                f"wait for the hold for ever: {_how_to_prepare(form, config)} before the hold"
            )
        work, key = partial(stage, signature, config), (stage, signature, config)
        await growth.make(device, workers, work, exclusive=exclusive, key=key)
        queue.check()
    return kernel.plans[kernel.key(signature, config)]


async def prepare(
    queue: OpQueue, kernel: Any, args: Sequence[Any], shape: tuple[Any, Any, Any] = (1, None, 0)
) -> None:
    """`shape` is the grid, the block and the shared bytes. Few kernels' code depends on it."""
    await queue.wait_until_unlocked()
    known = kernel_for(queue.device, kernel)
    grid, block, shared_bytes = shape
    block = (known.default_block or 1) if block is None else block
    config = parse_request(known, grid, block, shared_bytes).config
    splitter = Splitter(queue, known)
    descriptions = splitter.split(args)
    with known.release_check:
        form = Form(known, descriptions)
    if form.variant is not None:
        form = form.specialized(form.variant(splitter.values))
    await _load(queue, form, config)


class Call(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    grid: Any
    block: Any
    shared_bytes: int = 0


async def launch_together(queue: OpQueue, calls: Sequence[Call]) -> None:
    """All are queued, or none. For our own kernels: they take our arrays, and raise nothing."""
    launches = []
    for call in calls:
        binding, values = bind(queue, *call, False)
        launches.append(((await warm(queue, binding)).encode, values))
    for place, (encode, values) in enumerate(launches):
        if place:
            queue.enqueue_nowait(encode, (values, []), overflow=True)
        else:
            await queue.enqueue(encode, (values, []))
