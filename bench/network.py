"""Test hosts in network namespaces, joined by shaped links. No route leads out of them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from scenarios import MIB, Scenario


def batch(tool: str, namespace: str | None, lines: list[str]) -> None:
    inside = ["-n", namespace] if namespace else []
    subprocess.run([tool, *inside, "-batch", "-"], input="\n".join(lines), text=True, check=True)


def shape(device: str, mbit: float | None) -> list[str]:
    """A drop-tail link with a 40 ms queue. The burst lets one offloaded batch of packets through whole."""
    if mbit is None:
        return []
    return [f"qdisc add dev {device} root tbf rate {mbit}mbit burst 80kb latency 40ms"]


def touch_memory(folder: Path, size: int) -> None:
    """A virtual machine pays dearly for a page's first use, which would swamp the unshaped runs."""
    with tempfile.TemporaryFile(dir=folder) as file:
        zeros = bytes(MIB)
        for _ in range(size // MIB):
            file.write(zeros)


class Network:
    def __init__(self, scenario: Scenario, work: Path) -> None:
        self.scenario = scenario
        self.work = work
        self.prefix = f"lab{os.getpid()}"
        self.switch = f"{self.prefix}-sw"
        self.hosts = range(len(scenario.hosts))
        self.receivers = self.hosts[1 : -1 if scenario.from_url else None]
        self.processes: dict[int, list[subprocess.Popen]] = {}
        self.relays: list[subprocess.Popen] = []
        # What to do, by seconds from the start of the clock.
        self.agenda: list[tuple[float, Callable[[], object]]] = []

    def namespace(self, host: int) -> str:
        return f"{self.prefix}-h{host}"

    def address(self, host: int) -> str:
        return f"10.77.{host // 200}.{host % 200 + 1}"

    def home(self, host: int) -> Path:
        return self.work / f"h{host}"

    def spawn(self, host: int, *argv: object, **options: Any) -> subprocess.Popen:
        """Starts a program on a host, in that host's folder, logging to the file `log` there."""
        with open(self.home(host) / "log", "ab") as log:
            defaults: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.namespace(host), *map(str, argv)],
                cwd=self.home(host),
                start_new_session=True,
                **defaults | options,
            )
        self.processes.setdefault(host, []).append(process)
        return process

    def power_off(self, host: int) -> None:
        """The link goes first, so the host dies without a goodbye."""
        batch("ip", self.switch, [f"link set p{host} down"])
        self.stop_programs([host])

    def stop_programs(self, hosts: Iterable[int]) -> None:
        """Kills all that runs on those hosts, children that left their process group included."""
        for host in hosts:
            listed = subprocess.run(["ip", "netns", "pids", self.namespace(host)], capture_output=True, check=False)
            for pid in listed.stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            for process in self.processes.pop(host, []):
                process.kill()
                process.wait()

    def wire_bytes(self, host: int, direction: str) -> int:
        """What the host has sent ("tx") or received ("rx"), headers included."""
        shown = subprocess.check_output(["ip", "-n", self.namespace(host), "-j", "-s", "link", "show", "eth0"])
        return json.loads(shown)[0]["stats64"][direction]["bytes"]

    def __enter__(self) -> "Network":
        try:
            self.build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_programs(self.hosts)
        for relay in self.relays:
            relay.kill()
            relay.wait()
        for name in [self.switch, *map(self.namespace, self.hosts)]:
            subprocess.run(["ip", "netns", "del", name], stderr=subprocess.DEVNULL, check=False)

    def build(self) -> None:
        hosts, mtu = self.scenario.hosts, self.scenario.mtu
        names = [self.switch, *map(self.namespace, self.hosts)]
        batch("ip", None, [f"netns add {name}" for name in names])
        links, queues = ["link add core up type bridge"], []
        for rack in sorted({host.rack for host in hosts}):
            links += [
                f"link add rack{rack} up type bridge",
                f"link add up{rack} mtu {mtu} type veth peer name down{rack} mtu {mtu}",
                f"link set up{rack} master rack{rack} up",
                f"link set down{rack} master core up",
            ]
            for end in ("up", "down"):
                queues += shape(f"{end}{rack}", self.scenario.rack_uplink)
        for i, host in enumerate(hosts):
            links += [
                f"link add p{i} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {self.namespace(i)}",
                f"link set p{i} master rack{host.rack} up",
            ]
            if i:
                links += [f"link set p{i} mtu {self.scenario.path_mtu or mtu}", *self.impair(i)]
            queues += shape(f"p{i}", host.down)
        batch("ip", self.switch, links)
        batch("tc", self.switch, queues)
        for i, host in enumerate(hosts):
            (self.home(i) / "out").mkdir(parents=True)
            own = ["link set lo up", f"addr add {self.address(i)}/16 dev eth0", "link set eth0 up"]
            batch("ip", self.namespace(i), own)
            batch("tc", self.namespace(i), shape("eth0", host.up))
            if self.scenario.is_long:
                for name in ("rmem", "wmem"):
                    self.spawn(i, "sh", "-c", f"echo 4096 131072 {256 << 20} >/proc/sys/net/ipv4/tcp_{name}").wait()
            if not self.scenario.offload:
                features = ["tx", "off", "gso", "off", "tx-udp-segmentation", "off"]
                self.spawn(i, "ethtool", "-K", "eth0", *features).wait()

    def impair(self, host: int) -> list[str]:
        """Starts a relay if the scenario needs one, and returns the commands that put it in the host's path."""
        delay, loss = self.scenario.delay, self.scenario.loss
        if not delay and not loss:
            return []
        relay = [sys.executable, Path(__file__).with_name("relay.py"), f"near{host}", f"far{host}", delay, loss]
        relay += ["batches"] if self.scenario.is_long else []
        process = subprocess.Popen(["ip", "netns", "exec", self.switch, *map(str, relay)], stdout=subprocess.PIPE)
        self.relays.append(process)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError("the relay did not start")
        return [
            f"link add side{host} up type bridge",
            f"link set p{host} master side{host}",
            f"link set near{host} master side{host} up",
            f"link set far{host} master rack{self.scenario.hosts[host].rack} up",
        ]
