"""A stand-in for NVIDIA's driver: building it, and reading back what it was asked to do.

Tests reach it through `support.cards`. Its source is in `libcuda/`, and it never needs the GIL.

It copies and fills memory on a thread of its own, in the order that streams, events, graphs and the
legacy default stream give. It checks each launch against the cubin and the card, and logs it, but
runs no kernel. As on a GPU, the host cannot touch device memory, and freeing memory waits for all
the work on the card. A call that it lacks returns CUDA_ERROR_NOT_SUPPORTED. CUDA's runtime library
cannot start on it, so PyTorch and CuPy see no GPU.
"""

import contextlib
import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from cuda.pathfinder import find_nvidia_header_directory

#: The handle of the legacy default stream, and what the log calls it.
DEFAULT_STREAM = 1
_ILLEGAL_ADDRESS = 700


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    #: The most shared memory that a block can have.
    shared_bytes: int
    memory_bytes: int = 4 << 30

    @property
    def architecture(self):
        """As in sm_86."""
        return 10 * self.capability[0] + self.capability[1]


def _without_version(call):
    return re.sub(r"_v\d$", "", call)


def _generate(header, sources):
    """The names of the errors, and a refusal for each call that the sources lack."""
    ours = set(re.findall(r"^CUresult (cu\w+)\(", sources, re.MULTILINE))
    ours.add("cuGraphInstantiate")  # the header makes it a name for cuGraphInstantiateWithFlags
    calls = set(re.findall(r"CUresult CUDAAPI (cu\w+)\s*\(", header))
    errors = re.findall(r"^\s*(CUDA_(?:SUCCESS|ERROR_\w+))\s*= (\d+)", header, re.MULTILINE)
    return "\n".join(
        [
            "int stand_in_lacks(const char *call);",
            *(
                f'int {call}(void) {{ return stand_in_lacks("{call}"); }}'
                for call in sorted(calls)
                if _without_version(call) not in ours
            ),
            "const char *stand_in_error_name(int error) {",
            *(f'    if (error == {number}) return "{name}";' for name, number in errors),
            "    return 0;\n}\n",
        ]
    )


def build(folder):
    """Compiles it into `folder`. `CFLAGS` can add options, such as a sanitizer."""
    headers = find_nvidia_header_directory("cudart")
    if shutil.which("cc") is None or headers is None or not Path(headers, "cuda.h").exists():
        pytest.skip("needs a C compiler, and the CUDA toolkit's cuda.h")
    sources = sorted(Path(__file__).with_name("libcuda").glob("*.c"))
    generated = folder / "generated.c"
    generated.write_text(
        _generate(Path(headers, "cuda.h").read_text(), "".join(map(Path.read_text, sources)))
    )
    options = ["-shared", "-fPIC", "-pthread", "-g", "-Wall", "-Wl,-soname,libcuda.so.1"]
    options += ["-isystem", headers, *shlex.split(os.environ.get("CFLAGS", ""))]
    library = folder / "libcuda.so.1"
    subprocess.run(["cc", *options, *sources, generated, "-o", library, "-ldl"], check=True)
    (folder / "libcuda.so").symlink_to(library.name)


def variables(folder, cards):
    """The environment variables that give a process, and its children, these cards."""
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "STAND_IN_CARDS": "".join(
            "{},{}.{},{},{};".format(name, *capability, shared_bytes, memory_bytes)
            for name, capability, shared_bytes, memory_bytes in cards
        ),
    }


def _entry(line):
    entry = SimpleNamespace(**json.loads(line))
    entry.call = _without_version(entry.call)
    if hasattr(entry, "grid"):
        entry.grid, entry.block = tuple(entry.grid), tuple(entry.block)
        entry.parameters = [bytes.fromhex(each) for each in entry.parameters]
    if hasattr(entry, "cubin"):
        entry.cubin = ctypes.string_at(*entry.cubin)
    return entry


class Driver:
    """The stand-in that this process runs on.

    Each entry of its log has a `call`, and the `card` that was current, or -1. The rest depends on
    the call. Queries and changes of context are not logged.

    | call | has |
    |---|---|
    | `launch` | `name`, `architecture`, `stream`, `grid`, `block`, `shared_bytes`, `cooperative`, |
    | | and the bytes of each of its `parameters`. Graphs and all launch calls give these. |
    | `ran` | The same, when the stream has got as far as that launch. |
    | `load` | `name`, `architecture`, `cubin` |
    | `cuInit`, `cuDevicePrimaryCtxRetain` | `connections`: CUDA_DEVICE_MAX_CONNECTIONS, or None |
    | `cuMemAlloc`, `cuMemHostAlloc`, `cuMemFree`, `cuMemFreeHost` | `address`, `nbytes` |
    | copies and fills | `stream`, `target`, `source` or `value`, `nbytes` |
    | `cuStreamCreateWithPriority`, for every new stream | `stream`, `blocking`, `priority` |
    | `cuEventRecord`, `cuStreamWaitEvent` | `stream`, `event` |
    | a call that was refused | `refused`, which is the error's number, and `why` |
    """

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._library.stand_in_read_log.restype = c_size_t
        self._bytes_read = self._start = 0
        self._history = []

    @property
    def history(self):
        """The log since the process began."""
        text, buffer = bytearray(), ctypes.create_string_buffer(1 << 16)
        read = self._library.stand_in_read_log
        while nbytes := read(c_size_t(self._bytes_read), buffer, c_size_t(len(buffer))):
            text += buffer.raw[:nbytes]
            self._bytes_read += nbytes
        self._history += map(_entry, text.splitlines())
        return self._history

    def clear(self):
        """Starts the log anew, as happens before each test."""
        self._start = len(self.history)

    @property
    def log(self):
        return self.history[self._start :]

    def calls(self, *names):
        """The log's entries for these calls, less those that were refused."""
        return [each for each in self.log if each.call in names and not hasattr(each, "refused")]

    @property
    def launches(self):
        return self.calls("launch")

    @property
    def refusals(self):
        """Why each refused call in the log was refused."""
        return [f"{each.call}: {each.why}" for each in self.log if hasattr(each, "refused")]

    def _call(self, name, *args):
        result = getattr(self._library, name)(*args)
        assert not result, f"{name} failed with error {result}"

    @contextlib.contextmanager
    def current(self, card):
        """Makes the context of the card with this index current."""
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), card)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", None)

    @contextlib.contextmanager
    def stall(self, stream=DEFAULT_STREAM, card=0):
        """Keeps the stream with this handle busy until the block ends, as a long kernel would."""
        word = c_void_p()
        with self.current(card):
            self._call("cuMemHostAlloc", byref(word), c_size_t(4), 0)
            self._call("cuStreamWaitValue32_v2", c_void_p(int(stream)), word, 1, 0)
        try:
            yield
        finally:
            c_uint32.from_address(word.value).value = 1

    @contextlib.contextmanager
    def refusing(self, calls, error):
        """In the block, the calls whose names begin with `calls` do nothing and return `error`."""
        self._call("stand_in_refuse", calls.encode(), int(error))
        try:
            yield
        finally:
            self._call("stand_in_refuse", b"", 0)

    def fault(self, card=0, error=_ILLEGAL_ADDRESS):
        """From now on, the card does no work and its calls fail. The test needs `fresh=True`."""
        self._call("stand_in_fault", card, int(error))

    def peek(self, address, nbytes):
        """The bytes that are in device or pinned memory now, whatever work is queued."""
        buffer = ctypes.create_string_buffer(nbytes)
        self._call("stand_in_peek", buffer, c_void_p(int(address)), c_size_t(nbytes))
        return buffer.raw
