"""PyTorch's and CuPy's arrays, read directly. Either protocol would cost more than a launch."""

import sys
from operator import index

import numpy as np

from .dtypes import NARROW_FLOATS, stand_in
from .layout cimport Item, Layout, item_of, new_foreign, new_layout

#: As DLPack and the CUDA Array Interface name them: CUDA's legacy default stream, and each thread's
#: own, which the legacy one waits for.
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2
_NOT_DENSE = (
    "only plain dense tensors can be used: convert it with `.to_dense()` or `.dequantize()`"
)

cdef Py_ssize_t MOST_CLASSES = 256
cdef dict libraries = {}, tensor_items = {}
#: PyTorch's, once it has been seen.
cdef object strided = None, current_stream = None


cpdef str library_of(cls):
    """Which of the libraries that we know an array's class belongs to."""
    library = libraries.get(cls)
    if library is None:
        if len(libraries) >= MOST_CLASSES:
            libraries.clear()
        library = libraries[cls] = find_library(cls)
    return library


cdef str find_library(cls):
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if "torch" in packages and issubclass(cls, sys.modules["torch"].Tensor):
        return "torch"
    if "cupy" in packages and issubclass(cls, sys.modules["cupy"].ndarray):
        return "cupy"
    if not packages.isdisjoint(("jax", "jaxlib")) and hasattr(cls, "__dlpack__"):
        return "jax"
    is_numbas = not packages.isdisjoint(("numba", "numba_cuda_mlir"))
    return "numba" if is_numbas and hasattr(cls, "__cuda_array_interface__") else ""


cpdef Foreign borrow_from_library(int gpu, value):
    """A PyTorch tensor or a CuPy array on the GPU of that index. For anything else, None."""
    library = library_of(value.__class__)
    if gpu < 0:
        return None
    if library == "torch" and value.is_cuda and value.get_device() == gpu:
        return read_tensor(value, gpu)
    if library == "cupy" and value.data.device_id == gpu:
        return from_cupy(value, gpu)
    return None


cpdef on_any_thread(stream):
    """Replace the per-thread default stream with the legacy one, which waits for it.

    Another thread may do our wait, and to that thread the same handle means a different stream.
    """
    return DEFAULT_STREAM if not stream or stream == PER_THREAD_STREAM else stream


cpdef Foreign from_cupy(array, int gpu):
    current = sys.modules["cupy"].cuda.get_current_stream(gpu)
    cdef Layout layout = new_layout(array.shape, array.strides, item_of(array.dtype), False)
    # Keep the stream alive too. CuPy destroys it when it is dropped, and we may query it later.
    return new_foreign((array, current), array.data.ptr, layout, on_any_thread(current.ptr))


def from_tensor(tensor):
    return read_tensor(tensor, tensor.get_device())


cdef Foreign read_tensor(tensor, int gpu):
    global strided, current_stream
    if strided is None:
        strided = sys.modules["torch"].strided
    dtype = tensor.dtype
    cdef tuple known = tensor_items.get(dtype) or tensor_item(dtype)
    cdef Item item = known[0]
    cdef bint is_complex = known[1]
    cdef tuple shape, strides = None
    try:
        if tensor.layout is not strided:
            raise TypeError
        size = tensor.shape  # a subclass may give any object
        shape = (<tuple>size)[:] if isinstance(size, tuple) else tuple(map(index, size))
        if not tensor.is_contiguous():
            strides = tuple([step * item.itemsize for step in tensor.stride()])
    except (RuntimeError, TypeError):  # nested tensors have no plain shape
        raise TypeError(_NOT_DENSE) from None
    if tensor.is_neg() or (is_complex and tensor.is_conj()):
        raise TypeError("this tensor is a lazy view: pass `t.resolve_conj().resolve_neg()`")
    cdef Layout layout = new_layout(shape, strides, item, False)
    address = tensor.data_ptr()
    if not address and layout.size:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own: pass the plain tensor that "
            "holds its values"
        )
    stream = None
    if gpu >= 0:
        if current_stream is None:
            current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        stream = current_stream(gpu) or DEFAULT_STREAM
    # Hold the storage and not the tensor, since `t.data = ...` or `t.set_()` would free it.
    return new_foreign(tensor.untyped_storage(), address, layout, stream)


cdef tuple tensor_item(dtype):
    """Our item for one of PyTorch's dtypes, and whether that is complex."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("q"):
        raise TypeError(_NOT_DENSE)
    is_narrow = name in {narrow.name for narrow in NARROW_FLOATS.values()}
    is_known = is_narrow or isinstance(getattr(np, name, None), type)
    ours = np.dtype(name) if is_known else stand_in(name, dtype.itemsize)
    return tensor_items.setdefault(dtype, (item_of(ours), dtype.is_complex))
