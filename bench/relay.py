"""Joins two tap devices, and delays or loses the packets between them. It needs no netem.

Usage: relay.py TAP TAP ONE_WAY_SECONDS LOSS [batches]. Says "ready" once the devices exist.

With `batches`, an offloaded batch of packets crosses whole, so that a fast link can be carried. Loss still strikes
single packets, and splits their batch.
"""

import contextlib
import fcntl
import math
import os
import random
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x5002
CHECKSUM_TSO_AND_USO = 0x63
# Where the IPv4 header and the one of TCP or UDP start, after the offload header and Ethernet's.
IP, TRANSPORT = 24, 44
TCP = 6


def open_tap(name: str, takes_batches: bool) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUM_TSO_AND_USO if takes_batches else 0)
    return tap


def ones_sum(data: bytes | bytearray) -> int:
    return int.from_bytes(data, "big") % 0xFFFF or 0xFFFF


def part_of(frame: bytes, headers: int, start: int, end: int) -> bytes:
    """The batch's headers, made to fit these bytes of its payload."""
    part = bytearray(frame[:headers] + frame[headers + start : headers + end])
    protocol, length = part[IP + 9], len(part) - TRANSPORT
    if len(part) - headers <= struct.unpack_from("H", part, 4)[0]:
        part[1] = 0
    struct.pack_into(">H", part, IP + 2, len(part) - IP)
    struct.pack_into(">H", part, IP + 10, 0)
    struct.pack_into(">H", part, IP + 10, 0xFFFF - ones_sum(part[IP:TRANSPORT]))
    # The kernel completes the checksum from that of the pseudo-header.
    pseudo = ones_sum(part[IP + 12 : TRANSPORT] + struct.pack(">HH", protocol, length))
    if protocol == TCP:
        sequence = struct.unpack_from(">I", part, TRANSPORT + 4)[0]
        struct.pack_into(">I", part, TRANSPORT + 4, (sequence + start) % (1 << 32))
        struct.pack_into(">H", part, TRANSPORT + 16, pseudo)
    else:
        struct.pack_into(">HH", part, TRANSPORT + 4, length, pseudo)
    return bytes(part)


def packets_until_loss(loss: float) -> float:
    return math.log(1 - random.random()) // math.log(1 - loss) if loss else math.inf


def survivors(frame: bytes, loss: float) -> list[bytes]:
    packet_bytes = struct.unpack_from("H", frame, 4)[0]
    if not frame[1]:
        return [frame] if random.random() >= loss else []
    headers = TRANSPORT + (frame[TRANSPORT + 12] >> 4 << 2 if frame[IP + 9] == TCP else 8)
    parts, start, size = [], 0, len(frame) - headers
    while start < size:
        end = int(min(size, start + packets_until_loss(loss) * packet_bytes))
        if end - start == size:
            return [frame]
        if end > start:
            parts.append(part_of(frame, headers, start, end))
        start = end + packet_bytes
    return parts


def main() -> None:
    taps = [open_tap(name, sys.argv[5:] == ["batches"]) for name in sys.argv[1:3]]
    delay, loss = float(sys.argv[3]), float(sys.argv[4])
    print("ready", flush=True)
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        for tap in select.select(taps, [], [], wait)[0]:
            for frame in survivors(os.read(tap, 66_000), loss):
                held.append((time.monotonic() + delay, sum(taps) - tap, frame))
        while held and held[0][0] <= time.monotonic():
            _, tap, frame = held.popleft()
            # The device may not be up yet.
            with contextlib.suppress(OSError):
                os.write(tap, frame)


if __name__ == "__main__":
    main()
