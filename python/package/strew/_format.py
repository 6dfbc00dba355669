"""How a value is stored: a header, a pickle, and then its large buffers, each aligned so that it can be mapped."""

import ctypes
import mmap
import os
import pickle
import struct
from typing import Any

from ._types import UsageError

MAGIC = b"strew:p1"
ALIGNMENT = 64
MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t


def dump(value: object) -> list[bytes | memoryview]:
    """The parts to write, in order. Buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    bodies = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))]
    bodies += [buffer.raw() for buffer in buffers]
    header = MAGIC + struct.pack(f"<{len(bodies) + 1}Q", len(bodies), *map(len, bodies))
    parts: list[bytes | memoryview] = []
    for part in [memoryview(header), *bodies]:
        parts += [part, bytes(-len(part) % ALIGNMENT)]
    return parts


def load(descriptor: int) -> Any:
    """Buffers stay in the mapping, which lasts as long as any of them."""
    whole = _map(descriptor)
    if whole[: len(MAGIC)] != MAGIC:
        raise UsageError("the value was not made by this Python package")
    (count,) = struct.unpack_from("<Q", whole, len(MAGIC))
    end, bodies = len(MAGIC) + 8 * (count + 1), []
    for size in struct.unpack_from(f"<{count}Q", whole, len(MAGIC) + 8):
        start = end + -end % ALIGNMENT
        end = start + size
        bodies.append(whole[start:end])
    return pickle.loads(bodies[0], buffers=bodies[1:])


def _map(descriptor: int) -> memoryview:
    """Python's mappings of files each keep a descriptor open, of which a process often has only 1,024.

    So the file is put in the place of an anonymous mapping, which Python unmaps when the last view has gone.
    """
    mapping = mmap.mmap(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address, size = ctypes.c_void_p(), ctypes.c_ssize_t()
    ctypes.pythonapi.PyObject_AsReadBuffer(ctypes.py_object(mapping), ctypes.byref(address), ctypes.byref(size))
    if _libc.mmap(address, size.value, mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), f"cannot map the value: {os.strerror(ctypes.get_errno())}")
    return memoryview(mapping)
