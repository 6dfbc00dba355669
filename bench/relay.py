"""Joins two tap devices, and delays or loses the frames between them. It needs no netem.

Usage: relay.py TAP TAP ONE_WAY_SECONDS LOSS. Says "ready" once the devices exist.
"""

import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, IFF_TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TAP_WITHOUT_HEADER))
    return tap


def main() -> None:
    taps, delay, loss = [open_tap(name) for name in sys.argv[1:3]], float(sys.argv[3]), float(sys.argv[4])
    print("ready", flush=True)
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        for tap in select.select(taps, [], [], wait)[0]:
            frame = os.read(tap, 1 << 16)
            if random.random() >= loss:
                held.append((time.monotonic() + delay, sum(taps) - tap, frame))
        while held and held[0][0] <= time.monotonic():
            _, tap, frame = held.popleft()
            try:
                os.write(tap, frame)
            except OSError:
                pass  # The device is not up yet.


if __name__ == "__main__":
    main()
