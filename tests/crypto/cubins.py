"""Our kernels as a GPU would get them, on a machine that has only the toolkit."""

import struct
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numba.cuda import codegen, dispatcher

from trio_gpu.crypto._kernels import (
    blake3,
    cobblestone,
    ctr,
    gather,
    gcm,
    repeats,
    sha256,
    shared,
    tables,
)
from trio_gpu.crypto._keys import round_keys
from trio_gpu.crypto._sha256 import PLAIN

_KEY, _STATE, _HALF = round_keys(bytes(16)), PLAIN.state, np.uint64(0)
_BYTES, _WORDS, _OFFSETS = (np.zeros(1, dtype) for dtype in (np.uint8, np.int32, np.int64))
_EXTENTS, _TILING, _FULL = (_OFFSETS, 0), (0, 0), tables.FULL.argument

#: Arguments of the types that each kernel is launched with. NumPy's arrays stand in for ours.
ARGUMENTS = {
    ctr.aes_ctr: (*_KEY, (_HALF, _HALF), _BYTES, _BYTES, _FULL),
    gcm.begin: (*_KEY, _BYTES, 1, _BYTES, _EXTENTS, _EXTENTS, _EXTENTS, _FULL),
    gcm.gctr: (*_KEY, _BYTES, 1, _EXTENTS, 0, _BYTES, 0, _BYTES, 0, _BYTES, _FULL),
    gcm.ghash: (_BYTES, 1, _BYTES, _EXTENTS, 0, _EXTENTS, _FULL),
    gcm.ghash_short: (_BYTES, 1, _BYTES, _EXTENTS, 0, _EXTENTS, _FULL),
    gcm.write_tags: (_BYTES, 1, _BYTES, _EXTENTS),
    gcm.compare_tags: (_BYTES, 1, _BYTES, _EXTENTS, _BYTES),
    gcm.wipe: (_BYTES,),
    cobblestone.lay_out: (_STATE[:3], 0, 0, _BYTES, _OFFSETS),
    cobblestone.fail_together: (_BYTES, _OFFSETS),
    repeats.find_repeats: (_BYTES, 1, _HALF, _WORDS, _WORDS),
    gather.gather: (_BYTES, _OFFSETS, _EXTENTS, _TILING),
    sha256.hash_rows: (_BYTES, 0, True, _BYTES, _STATE, 0, 0),
    sha256.hash_ragged: (_BYTES, _OFFSETS, _WORDS.view(np.uint32), _BYTES, _STATE, 0),
    sha256.hash_level: (_BYTES, _BYTES, _STATE),
    sha256.resume_hash: (_BYTES, True, _BYTES, 0),
    blake3.hash_chunks: (_BYTES, _OFFSETS, 0, _EXTENTS, _TILING, _STATE, 0, _BYTES, _BYTES),
    blake3.hash_parents: (_BYTES, _TILING, _EXTENTS, _TILING, _STATE, 0, _BYTES, _BYTES),
    shared.shared_sha256: (0,),
    shared.shared_blake3: (0,),
    shared.shared_aes_ctr: (0, _FULL),
    shared.shared_aes_gcm: (0, _FULL),
}


def compiled(kernel, arguments, **options):
    """numba's library of code for it. The slow part, from Python to LLVM, serves every card."""
    argtypes = tuple(map(kernel.typeof_pyval, arguments))
    device = SimpleNamespace(compute_capability=(9, 0))
    with (
        mock.patch.object(dispatcher, "get_current_device", lambda: device),
        mock.patch.object(codegen.devices, "get_context", lambda: SimpleNamespace(device=device)),
    ):
        options = kernel.targetoptions | options
        return dispatcher._Kernel(kernel.py_func, argtypes, **options).library


def cubin(library, capability):
    return bytes(library.get_cubin((*capability, "a" if capability >= (9, 0) else "")).code)


def local_bytes(cubin):
    """The largest stack frame of its functions. Spills, local arrays and calls all go there."""
    return max(_attribute(cubin, 0x11))  # EIATTR_FRAME_SIZE


def _attribute(cubin, wanted):
    """Its value for each function, from the ELF's `.nv.info` section."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count, names = struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + step * n) for n in range(count)]
    names_at = sections[names][1]
    [(_, at, size)] = [s for s in sections if cubin.startswith(b".nv.info\0", names_at + s[0])]
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, at)
        if attribute == wanted:
            yield struct.unpack_from("<II", cubin, at + 4)[1]
        at += 4 + (length if form == 4 else 0)  # the other forms hold their value in `length`
