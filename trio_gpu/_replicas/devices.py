"""Which GPUs the names mean. A child lists them, so that this process never starts CUDA."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from .._backends import discovery
from .._errors import NoGpuError
from .channel import Kind
from .packing import pack
from .process import Process

#: Every visible GPU, or else the CPU device. As a name in a list, "auto" is only the first GPU.
_ALL = discovery.Choice("all")


class Device(NamedTuple):
    #: As the parent knows it.
    name: str
    #: Its entry in CUDA_VISIBLE_DEVICES: an index or a UUID. It is empty for the CPU device.
    visible: str
    #: The product's name, as `DeviceInfo` has it.
    model: str = ""

    def environment(self) -> dict[str, str]:
        inside = "cuda:0" if self.visible else "cpu"
        return {"CUDA_VISIBLE_DEVICES": self.visible, "TRIO_GPU_DEVICE": inside}


def parse(devices: object) -> list[discovery.Choice]:
    if devices is None or isinstance(devices, str) or not isinstance(devices, Iterable):
        choice = discovery.parse(devices)
        return [_ALL if choice.kind == "auto" else choice]
    if choices := list(map(discovery.parse, devices)):
        return choices
    raise ValueError("devices is empty: name at least one, or pass None for every GPU")


async def find(choices: list[discovery.Choice]) -> list[Device]:
    kinds = {choice.kind for choice in choices}
    models = [] if kinds == {"cpu"} else await _list_gpus(needs_one="cuda" in kinds)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = range(len(models)) if listed is None else listed.split(",")
    gpus = [
        Device(f"cuda:{index}", str(entry).strip(), model)
        for index, (entry, model) in enumerate(zip(entries, models, strict=False))
    ]
    if not gpus and kinds & {"auto", "all"}:
        warnings.warn(
            "no NVIDIA GPU was found, so replicas will run on the CPU device. To choose it without "
            "this warning, pass devices=['cpu'] or set TRIO_GPU_DEVICE=cpu.",
            RuntimeWarning,
            stacklevel=6,
        )
    found = []
    for kind, index in choices:
        if kind == "cpu" or (kind != "cuda" and not gpus):
            found.append(Device("cpu", ""))
        elif index >= len(gpus):
            raise NoGpuError(
                f"there is no cuda:{index}: this process sees {len(gpus)} GPU(s), counted from 0"
            )
        else:
            found += gpus if kind == "all" else [gpus[index]]
    return found


async def _list_gpus(*, needs_one: bool) -> list[str]:
    process = await Process.start(os.environ)
    try:
        process.send(Kind.LIST_GPUS, 0, pack(needs_one, ""))
        return list(await process.answer())
    finally:
        await process.end()
