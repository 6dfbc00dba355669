"""How a value is stored: a header, a pickle, and then its large buffers, each aligned so that it can be mapped."""

import mmap
import pickle
import struct
from typing import Any

from ._types import UsageError

MAGIC = b"strew:p1"
ALIGNMENT = 64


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
    whole = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    if whole[: len(MAGIC)] != MAGIC:
        raise UsageError("the value was not made by this Python package")
    (count,) = struct.unpack_from("<Q", whole, len(MAGIC))
    end, bodies = len(MAGIC) + 8 * (count + 1), []
    for size in struct.unpack_from(f"<{count}Q", whole, len(MAGIC) + 8):
        start = end + -end % ALIGNMENT
        end = start + size
        bodies.append(whole[start:end])
    return pickle.loads(bodies[0], buffers=bodies[1:])
