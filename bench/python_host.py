"""One host of the contenders that pass a value to Python tasks. It prints a line when ready, and starts at one."""

import os
import sys
import time
from pathlib import Path
from typing import Any


def keep(value: bytes, home: str) -> None:
    Path(home, "part").write_bytes(value)
    Path(home, "part").rename(Path(home, "out/payload"))


def warm_up(handle: Any) -> str:
    """The pause makes each executor take one task."""
    time.sleep(3 + len(handle.value))
    return os.environ["HOST_HOME"]


def main(way: str, payload: str = "", address: str = "", key: str = "", hosts: str = "0") -> None:
    if way != "read":
        os.environ |= {"STREW_TRACKER": address, "STREW_KEY": key, "TMPDIR": os.getcwd()}
    if way != "spark":
        import strew

        broadcast: Any = strew.broadcast
    if way == "read":
        keep(strew.Broadcast[bytes](input("ready\n")).value, ".")
    elif way == "publish":
        input("ready\n")
        print(broadcast(Path(payload).read_bytes()))
    else:
        import pyspark

        os.environ |= {"SPARK_LOCAL_IP": address, "SPARK_LOCAL_HOSTNAME": address, "PYSPARK_PYTHON": sys.executable}
        settings = [("spark.ui.enabled", "false"), ("spark.executor.memory", "600m"), ("spark.local.dir", os.getcwd())]
        context = pyspark.SparkContext(f"spark://{address}:7077", "lab", conf=pyspark.SparkConf().setAll(settings))
        tasks = context.parallelize(range(int(hosts)), int(hosts))
        if way == "spark":
            broadcast = context.broadcast
        small = broadcast(b"")
        while len(set(tasks.map(lambda _: warm_up(small)).collect())) < int(hosts):
            pass
        input("ready\n")
        handle = broadcast(Path(payload).read_bytes())
        tasks.foreach(lambda _: keep(handle.value, os.environ["HOST_HOME"]))
    sys.stdin.read()


main(*sys.argv[1:])
