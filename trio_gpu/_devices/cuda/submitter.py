"""Hands copies and launches to the driver from native code, on a thread of its own.

The driver takes a quarter of all the time that a small job may take. The loop would spend that
waiting, and a Python thread could not take it over without fighting the loop for the GIL.

A record is a header and then 8-byte slots. The header holds a function (or `UPLOAD` or `DOWNLOAD`),
a launch's shape, and the number of slots. Those are a launch's parameters, or a copy's target,
source and size.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from cuda.bindings import driver as cu

from ..interface import DeviceFault
from .driver import Context

UPLOAD, DOWNLOAD = 0, 1
launch_header = struct.Struct("<Q8I").pack
copy_record = struct.Struct("<Q28xI3Q").pack


class _Mailbox(ctypes.Structure):
    _fields_ = (
        ("posted", ctypes.c_uint64 * 8),
        ("finished", ctypes.c_uint64 * 8),
        ("context", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("records", ctypes.c_char_p),
        ("nbytes", ctypes.c_int64),
        ("result", ctypes.c_int32),
    )


def _compile(libc: ctypes.CDLL) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(Path(__file__).with_suffix(".ll").read_text())
    libcuda = ctypes.CDLL("libcuda.so.1")
    for function in module.functions:
        if function.is_declaration:
            library = libcuda if function.name.startswith("cu") else libc
            address = ctypes.cast(getattr(library, function.name), ctypes.c_void_p).value
            function.name = f"trio_gpu.{function.name}"
            llvm.add_symbol(function.name, address)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class Submitter:
    def __init__(self, context: Context) -> None:
        """Slow."""
        libc = ctypes.CDLL(None)
        self._engine = _compile(libc)
        pointer = ctypes.c_void_p
        submit = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, ctypes.c_char_p, ctypes.c_int64)
        self._submit = submit(self._engine.get_function_address("submit"))
        ring = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, pointer)
        self._ring = ring(self._engine.get_function_address("ring"))
        self._context, self._libc = context, libc
        #: Held while the thread has records; and for good, if there is no thread.
        self._busy = threading.Lock()

        # From the C library and never freed, since the thread outlives the interpreter's objects.
        libc.calloc.restype = ctypes.c_void_p
        address = libc.calloc(1, ctypes.sizeof(_Mailbox))
        self._mailbox = _Mailbox.from_address(address)
        self._mailbox.context = int(context.handle)
        self._posted = ctypes.c_void_p(address + _Mailbox.posted.offset)
        self._finished = ctypes.c_void_p(address + _Mailbox.finished.offset)
        serve = ctypes.c_void_p(self._engine.get_function_address("serve"))
        if (
            len(os.sched_getaffinity(0)) == 1
            or libc.sem_init(self._posted, 0, 0)
            or libc.sem_init(self._finished, 0, 0)
            or libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, serve, self._posted)
        ):
            self._busy.acquire()

    def submit(self, stream: int, records: bytes) -> None:
        """On the calling thread."""
        self._check(self._submit(self._mailbox.context, stream, records, len(records)))

    def ring(self, stream: Any, eventfd: int) -> None:
        self._check(self._ring(self._mailbox.context, int(stream), eventfd))

    def post(self, stream: int, records: bytes) -> bool:
        """Give the thread work, unless it has some. The caller must then `collect`."""
        if not self._busy.acquire(blocking=False):
            return False
        mailbox = self._mailbox
        mailbox.stream, mailbox.records, mailbox.nbytes = stream, records, len(records)
        self._libc.sem_post(self._posted)
        return True

    def collect(self, wait: bool) -> bool:
        """Says whether the thread has finished."""
        while (self._libc.sem_wait if wait else self._libc.sem_trywait)(self._finished):
            if not wait:  # a wait fails only when a signal interrupts it
                return False
        result, self._mailbox.records = self._mailbox.result, b""
        self._busy.release()
        self._check(result)
        return True

    def _check(self, result: int) -> None:
        if result:
            self._context.check()
            # Its caller has been told that it was queued, so this cannot be a mere refusal.
            raise DeviceFault(f"queued work was refused with {cu.CUresult(result).name}")


class Outbox:
    """One stream's records that the driver has yet to see. Any thread may `send`."""

    def __init__(self, submitter: Submitter, stream: int) -> None:
        self._submitter, self._stream = submitter, stream
        self.records: list[bytes] = []
        #: Once records are lost, every later `send` fails, so that no wait can succeed.
        self.fault: str | None = None
        self._posted = False
        self._lock = threading.Lock()

    def empty(self) -> bool:
        # In this order: records leave the list, and `_posted` changes, only under the lock.
        return not (self.records or self._lock.locked() or self._posted or self._lock.locked())

    def send(self, wait: bool) -> None:
        """With `wait`, all is in the stream on return. Without, it may just be on its way."""
        if not self._lock.acquire(blocking=wait):
            return
        try:
            if self.fault is not None:
                raise DeviceFault(self.fault)
            if self._posted:
                self._posted = False  # also if collecting raises
                if not self._submitter.collect(wait):
                    self._posted = True
                    return
            count = len(self.records)
            if count:
                records = b"".join(self.records[:count])
                del self.records[:count]
                self._posted = not wait and self._submitter.post(self._stream, records)
                if not self._posted:
                    self._submitter.submit(self._stream, records)
        except DeviceFault as fault:
            self.fault = str(fault)
            self.records.clear()
            raise
        finally:
            self._lock.release()
