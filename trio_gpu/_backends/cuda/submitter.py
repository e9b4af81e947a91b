"""Native code that gives records to the driver, and a thread of our own that can run it.

The driver takes as long over a launch as all our Python takes over a small job. The loop would
spend that time waiting, and a Python thread could not take it over without fighting the loop for
the GIL. So a busy stream *posts* its records to a thread that needs no GIL.
"""

from __future__ import annotations

import ctypes
import itertools
from ctypes import c_char_p, c_int32, c_uint64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .. import machine

#: How often the thread looks for more work before it sleeps. That takes some 0.3 ms.
_SPINS = 1200
_prefixes = (f"trio_gpu.{number}." for number in itertools.count())


class NativeStream(ctypes.Structure):
    """A stream as the native code knows it."""

    _fields_ = (
        ("context", c_void_p),
        ("handle", c_void_p),
        # For waiting on other libraries' streams.
        ("event", c_void_p),
        # How many posts there have been, and how many of them the thread has given to the driver.
        ("posted", c_uint64),
        ("done", c_uint64),
        # The first error that the thread met. There was no caller to tell, so it stays.
        ("error", c_int32),
    )


class _Mailbox(ctypes.Structure):
    """A linked list of posts, and a semaphore that counts them."""

    _fields_ = (
        ("semaphore", c_uint64 * 8),
        ("first", c_void_p),
        ("last", c_void_p),
        ("spins", c_uint64),
    )


def _compile(driver: Any, libc: ctypes.CDLL) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(Path(__file__).with_suffix(".ll").read_text())
    module.verify()
    prefix = next(_prefixes)  # LLVM has one table of symbols for the whole process
    for function in module.functions:
        if function.is_declaration:
            library = driver if function.name.startswith("cu") else libc
            address = ctypes.cast(getattr(library, function.name), c_void_p).value
            function.name = prefix + function.name
            llvm.add_symbol(function.name, address)
    target = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, target)
    engine.finalize_object()
    return engine


class Submitter:
    """The functions of `submitter.ll`. Each takes the address of a `NativeStream` first.

    The thread outlives the interpreter's objects, so nothing that it uses is ever freed.
    """

    def __init__(self, driver: Any) -> None:
        """Slow. `driver` is the driver's library, as ctypes gives it."""
        self._libc = libc = ctypes.CDLL(None)
        libc.calloc.restype = c_void_p
        engine = _compile(driver, libc)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        address = engine.get_function_address

        without_gil, with_gil = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE
        self.submit = without_gil(c_int32, c_void_p, c_char_p, c_uint64)(address("submit"))
        self.query = without_gil(c_int32, c_void_p, c_void_p, c_uint64)(address("query"))
        self.flush = without_gil(None, c_void_p, c_uint64)(address("flush"))
        post = with_gil(c_uint64, c_void_p, c_void_p, c_char_p, c_uint64)(address("post"))

        mailbox = self._allocate(_Mailbox)
        mailbox.first = mailbox.last = libc.calloc(3, 8)
        mailbox.spins = _SPINS
        at = ctypes.byref(mailbox)
        self.post = partial(post, ctypes.addressof(mailbox))
        self.has_thread = not (
            machine.cores() == 1
            or libc.sem_init(at, 0, 0)
            or libc.pthread_create(ctypes.byref(c_void_p()), None, c_void_p(address("serve")), at)
        )

    def _allocate(self, structure: Any) -> Any:
        return structure.from_address(self._libc.calloc(1, ctypes.sizeof(structure)))

    def new_stream(self, context: int, handle: int, event: int) -> NativeStream:
        stream: NativeStream = self._allocate(NativeStream)
        stream.context, stream.handle, stream.event = context, handle, event
        return stream
