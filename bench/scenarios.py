"""The networks that the lab builds, and the least time that physics allows on each."""

from dataclasses import dataclass, replace
from typing import Any

MIB = 1 << 20
# Payload's share of a full Ethernet frame over TCP. A ratio of 1.00 is one plain TCP copy.
GOODPUT = 1448 / 1514


@dataclass(frozen=True)
class Host:
    up: float | None  # Mbit/s; None leaves the link unshaped
    down: float | None
    rack: int = 0
    judged: bool = True  # the clock stops when every judged host has the file
    dies_at: float | None = None  # share of the ideal time at which it is killed
    joins_at: float = 0  # share of one copy's time after which its daemon starts


@dataclass(frozen=True)
class Scenario:
    about: str
    size: int
    hosts: tuple[Host, ...]  # host 0 holds the file
    rack_uplink: float | None = None
    mtu: int = 1500
    # These affect the link of every receiver.
    loss: float = 0  # each way
    delay: float = 0  # seconds each way
    path_mtu: int | None = None  # the hosts are not told
    offload: bool = True
    is_long: bool = False  # the relay passes whole batches, and TCP's buffers are as large as it needs
    text: bool = False  # a log in place of random bytes
    weights: bool = False  # bf16 numbers in place of random bytes
    # Only strew knows of the rest.
    changed: float = 0  # the hosts hold a version in which this share of the numbers differs, and the sender has it too
    labelled: bool = True  # each host names its rack as its zone
    earlier_sends: int = 0  # untimed, each of other bytes, and finished before the timed one
    small_buffers: bool = False
    files: int = 1  # `size` is split among this many sends at once
    background: int = 0  # the size of an untimed send that is already running
    from_url: bool = False  # the last host is no peer, and serves the file over HTTP
    connection_rate: int = 0  # the bytes per second that it gives each connection
    send_flags: str = ""
    peer_flags: str = ""
    limit: float | None = None  # the Mbit/s of payload that those flags allow

    @property
    def names(self) -> list[str]:
        return ["payload", *(f"payload{number}" for number in range(1, self.files))]

    @property
    def judged(self) -> list[int]:
        return [i for i, host in enumerate(self.hosts) if i and host.judged]

    def ideal_seconds(self) -> float | None:
        copy = self.copy_seconds()
        return copy and copy * (1 + max(host.joins_at for host in self.hosts))

    def copy_seconds(self) -> float | None:
        """The fluid bound: the source's uplink, the slowest judged link, all uplinks shared, or a rack's supply."""
        if self.limit:
            return self.size * 8 / (self.limit * 1e6)
        source = self.hosts[0]
        if source.up is None:
            return None
        limits = [source.up, sum(host.up or 0 for host in self.hosts) / len(self.judged)]
        limits += [self.hosts[i].down or source.up for i in self.judged]
        if self.rack_uplink:
            limits.append(self.rack_uplink)
            for rack in {self.hosts[i].rack for i in self.judged}:
                supply = self.rack_uplink + sum(host.up or 0 for host in self.hosts if host.rack == rack)
                limits.append(supply / sum(self.hosts[i].rack == rack for i in self.judged))
        return self.size * 8 / (min(limits) * 1e6 * GOODPUT)


def alike(receivers: int, mbit: float | None) -> tuple[Host, ...]:
    return (Host(mbit, mbit),) * (receivers + 1)


def changed(hosts: tuple[Host, ...], which: range | list[int], **fields: Any) -> tuple[Host, ...]:
    return tuple(replace(host, **fields) if i in which else host for i, host in enumerate(hosts))


# The links are slow so that two cores can drive all of them at once.
FLAT = alike(16, 50)
RACKS = tuple(replace(host, rack=i % 4) for i, host in enumerate(FLAT))
PAIR = alike(1, 50)
RAW = alike(1, None)
LONG = Scenario("1 receiver, 1.6 Gbit/s with 100 ms each way", 4096 * MIB, alike(1, 1600), delay=0.1, is_long=True)

SCENARIOS = {
    "pair": Scenario("1 receiver, 50 Mbit/s", 32 * MIB, PAIR),
    "flat": Scenario("16 receivers, 50 Mbit/s", 64 * MIB, FLAT),
    "wide": Scenario("64 receivers, 5 Mbit/s", 16 * MIB, alike(64, 5)),
    "stragglers": Scenario(
        "as flat, 2 hosts at a tenth of the speed; the other 14 are timed",
        64 * MIB,
        changed(FLAT, [3, 10], up=5, down=5, judged=False),
    ),
    "weak-uplinks": Scenario(
        "as flat, every second host uploads at a quarter of the speed",
        48 * MIB,
        changed(FLAT, range(1, 17, 2), up=12.5),
    ),
    "racks": Scenario("as flat, in 4 racks whose uplinks are as fast as one host", 64 * MIB, RACKS, rack_uplink=50),
    "racks-stragglers": Scenario(
        "as racks, 2 hosts at an eighth of the speed; the other 14 are timed",
        64 * MIB,
        changed(RACKS, [3, 10], up=6.25, down=6.25, judged=False),
        rack_uplink=50,
    ),
    "unlabelled": Scenario("as racks, but no host is given --zone", 64 * MIB, RACKS, rack_uplink=50, labelled=False),
    "unlabelled-third": Scenario(
        "as unlabelled, after two earlier sends", 64 * MIB, RACKS, rack_uplink=50, labelled=False, earlier_sends=2
    ),
    "absent-uplink": Scenario(
        "5 receivers, 50 Mbit/s; one uploads at a fiftieth of that", 64 * MIB, changed(alike(5, 50), [2], up=1)
    ),
    "churn": Scenario(
        "as flat, 4 hosts lose power 40% of the way in; the other 12 are timed",
        64 * MIB,
        changed(FLAT, [1, 6, 7, 12], dies_at=0.4, judged=False),
    ),
    "small": Scenario("1 MiB to 64 receivers, 5 Mbit/s", MIB, alike(64, 5)),
    "raw-1": Scenario("1 receiver, unshaped: the CPU is the limit", 1024 * MIB, RAW),
    "jumbo": Scenario("as raw-1, with an MTU of 9,000", 1024 * MIB, RAW, mtu=9000),
    "raw-4": Scenario("4 receivers, unshaped: the CPU is the limit", 512 * MIB, alike(4, None)),
    "lossy": Scenario("as pair, 0.5% of the packets are lost", 32 * MIB, PAIR, loss=0.005),
    "distant": Scenario("as pair, with 20 ms of delay each way", 32 * MIB, PAIR, delay=0.02),
    "long": LONG,
    "long-lossy": replace(LONG, about="as long, 0.1% of the packets are lost", loss=0.001),
    "mtu-1280": Scenario("as pair, the path drops packets above 1,280 bytes", 32 * MIB, PAIR, path_mtu=1280),
    "no-offload": Scenario("as pair, without segmentation or checksum offload", 32 * MIB, PAIR, offload=False),
    "small-buffers": Scenario("as raw-1, UDP buffers capped at 208 KiB", 1024 * MIB, RAW, small_buffers=True),
    "late": Scenario(
        "as flat, 8 hosts join when the rest are half done", 64 * MIB, changed(FLAT, range(9, 17), joins_at=0.5)
    ),
    "four": Scenario("four sends at once, each as flat", 256 * MIB, FLAT, files=4),
    "behind": Scenario("256 KiB on the links of flat, while 1 GiB is being sent", MIB // 4, FLAT, background=1 << 30),
    "text": Scenario("as flat, but a text log", 64 * MIB, FLAT, text=True),
    "weights": Scenario("as pair, but bf16 weights", 32 * MIB, PAIR, weights=True),
    "step": Scenario("as flat, 1.5% of bf16 weights have changed", 64 * MIB, FLAT, weights=True, changed=0.015),
    "url": Scenario(
        "as flat, from nginx on one more host", 64 * MIB, (*FLAT, Host(50, 50, judged=False)), from_url=True
    ),
    "capped-url": Scenario(
        "1 receiver, unshaped, from nginx, which gives each connection 10 MB/s",
        1024 * MIB,
        (*RAW, Host(None, None, judged=False)),
        from_url=True,
        connection_rate=10_000_000,
    ),
    "max-rate": Scenario(
        "4 receivers, unshaped, --max-rate 80Mbit", 64 * MIB, alike(4, None), send_flags="--max-rate 80Mbit", limit=80
    ),
    "max-upload": Scenario(
        "two sends down a chain of 2, unshaped, --max-upload 80Mbit",
        64 * MIB,
        alike(2, None),
        files=2,
        send_flags="--strategy chain",
        peer_flags="--max-upload 80Mbit",
        limit=80,
    ),
    "max-download": Scenario(
        "two sends to 1 receiver, unshaped, --max-download 80Mbit",
        64 * MIB,
        RAW,
        files=2,
        peer_flags="--max-download 80Mbit",
        limit=80,
    ),
}
