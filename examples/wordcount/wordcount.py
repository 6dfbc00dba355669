#!/usr/bin/env python3
"""Counts the words of the dictionary in a text. Each executor takes a share of the lines; the driver adds them up.

strew submit --files examples/wordcount --executors 3 --driver './wordcount.py driver' -- ./wordcount.py executor
"""

import json
import os
import re
import socket
import sys
import time
from collections import Counter
from pathlib import Path

# Applications that run at the same time have different numbers, and so different ports.
PORT = 19000 + int(os.environ["STREW_APP_ID"].rsplit("-", 1)[1]) % 1000
DRIVER = (os.environ["STREW_APP_DRIVER_HOST"], PORT)
WORLD_SIZE = int(os.environ["WORLD_SIZE"])


def driver() -> None:
    # A rank that is started again may report twice.
    shares: dict[int, Counter[str]] = {}
    family = socket.AF_INET6 if ":" in DRIVER[0] else socket.AF_INET
    with socket.create_server(DRIVER, family=family) as server:
        while len(shares) < WORLD_SIZE:
            with server.accept()[0] as connection:
                rank, counts = json.load(connection.makefile())
            shares[rank] = Counter(counts)
    for word, count in sorted(sum(shares.values(), Counter()).items()):
        print(word, count)


def executor() -> None:
    rank = int(os.environ["RANK"])
    dictionary = set(Path("dictionary.txt").read_text().split())
    lines = Path("text.txt").read_text().lower().splitlines()[rank::WORLD_SIZE]
    counts = Counter(word for line in lines for word in re.findall(r"\w+", line) if word in dictionary)
    while True:
        try:
            with socket.create_connection(DRIVER) as connection:
                return connection.sendall(json.dumps([rank, counts]).encode())
        except ConnectionRefusedError:
            time.sleep(0.05)


if __name__ == "__main__":
    {"driver": driver, "executor": executor}[sys.argv[1]]()
