"""Ways to get one file from host 0 to `out/payload` on every other host.

Each is a generator: what comes before its `yield` starts the daemons and is not timed; what comes
after is timed, from a file that nothing has read or hashed yet. A second `yield` hands over the
commands that report the result: they must then exit 0, and the clock runs until they do.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from network import Network
from slurm import allocate

HERE = Path(__file__).resolve().parent


def serve(net: Network, host: int, folder: Path) -> str:
    config = net.home(host) / "nginx.conf"
    config.write_text(
        "daemon off; user root; worker_processes auto; pid nginx.pid; error_log stderr; events {}\n"
        f"http {{ access_log off; sendfile on; server {{ listen {net.address(host)}:80; root {folder}; }} }}"
    )
    rate = net.scenario.connection_rate
    nginx = [sys.executable, HERE / "paced_nginx.py", net.address(host), rate] if rate else ["nginx"]
    net.spawn(host, *nginx, "-p", net.home(host), "-c", config)
    time.sleep(0.5)
    return f"http://{net.address(host)}"


def http(net: Network, payload: Path) -> Iterator[None]:
    """Every host downloads from nginx on the source."""
    url = f"{serve(net, 0, payload.parent)}/{payload.name}"
    yield
    for host in net.receivers:
        net.spawn(host, "sh", "-c", f"curl -sSf --noproxy '*' -o part {url} && mv part out/payload")


def pipe(net: Network, payload: Path) -> Iterator[None]:
    """The hand-made `nc | tee | nc` chain: no checks, no encryption, no repair."""
    for host in net.receivers:
        onward = f"nc -N {net.address(host + 1)} 9000" if host + 1 in net.receivers else "cat >/dev/null"
        whole = f'[ "$(stat -c %s part)" = {payload.stat().st_size} ] && mv part out/payload'
        script = f"nc -dl {net.address(host)} 9000 | {{ tee part; {whole}; }} | {{ sleep 0.5; {onward}; }}"
        net.spawn(host, "sh", "-c", script)
    time.sleep(1.5)
    yield
    net.spawn(0, "sh", "-c", f"nc -N {net.address(1)} 9000 < {payload}")


def libtorrent(net: Network, payload: Path) -> Iterator[None]:
    """libtorrent 2 over plain TCP, tuned for a LAN, with every address known in advance."""
    everyone = [net.address(host) for host in net.hosts]
    piped: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    hosts: list[Any] = [
        net.spawn(host, sys.executable, HERE / "libtorrent_host.py", host, payload, *everyone, **piped)
        for host in net.hosts
    ]
    for process in hosts:
        if not process.stdout.readline():
            raise RuntimeError("a libtorrent host did not start: pip install libtorrent")
    yield
    hosts[0].stdin.close()
    hosts[0].stdout.readline()
    for process in hosts[1:]:
        process.stdin.close()


def find_strew() -> str:
    binary = os.path.abspath(shutil.which(os.environ.get("STREW", "target/release/strew")) or "")
    if not os.path.isfile(binary):
        raise RuntimeError("no strew binary: run `cargo build --release`, or set STREW")
    return binary


def start_leader(net: Network, command: str) -> tuple[str, Path, str]:
    """Returns the binary, the folder of the keys, and the leader's address."""
    binary, keys = find_strew(), net.work / "keys"
    subprocess.run([binary, "init", keys], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    net.spawn(0, binary, command, "--key", keys / "tracker.pem", "--data-dir", "data")
    return binary, keys, f"{net.address(0)}:7440"


def strew(net: Network, payload: Path, peer_flags: str = "") -> Iterator[list[subprocess.Popen] | None]:
    """The product. STREW names the binary; STREW_SEND and STREW_PEER add flags."""
    binary, keys, address = start_leader(net, "tracker")

    def joining(host: int, role: str) -> list[object]:
        zone = ["--zone", f"rack{scenario.hosts[host].rack}"] if scenario.labelled else []
        return ["--tracker", address, "--key", keys / f"{role}.pem", *zone]

    def start_peer(host: int) -> None:
        own = ["--name", f"h{host}", "--data-dir", "data", "--dest-root", "out"]
        flags = f"{scenario.peer_flags} {peer_flags} {os.environ.get('STREW_PEER', '')}".split()
        net.spawn(host, binary, "peer", *joining(host, "peer"), *own, *flags, env=environment)

    def send(path: Path | str, *more: object) -> subprocess.Popen:
        flags = f"{scenario.send_flags} {os.environ.get('STREW_SEND', '')}".split()
        return net.spawn(0, binary, "send", path, "--to", "all", *joining(0, "admin"), *flags, *more, env=environment)

    scenario, environment = net.scenario, dict(os.environ, NO_PROXY="*")
    if scenario.small_buffers:
        # The lab's own folder may forbid executable files.
        environment["LD_PRELOAD"] = str(Path(binary).with_name("small_buffers.so"))
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", environment["LD_PRELOAD"], HERE / "small_buffers.c"], check=True
        )
    for host in net.receivers:
        if share := scenario.hosts[host].joins_at:
            net.agenda.append((share * (scenario.copy_seconds() or 0), partial(start_peer, host)))
        else:
            start_peer(host)
    waiting = ["--tracker", address, "--key", keys / "admin.pem", "--wait", len(net.receivers) - len(net.agenda)]
    if net.spawn(0, binary, "peers", *waiting).wait(timeout=30):
        raise RuntimeError("the peers did not join")
    for number in range(scenario.earlier_sends):
        earlier = net.home(0) / f"earlier{number}"
        earlier.write_bytes(os.urandom(scenario.size))
        if send(earlier).wait(timeout=600):
            raise RuntimeError("an earlier send failed")
    base = payload.with_name("base")
    if scenario.changed:
        # Under another name, so that the payload's own shows when it has arrived.
        if send(base).wait(timeout=600):
            raise RuntimeError("the base was not sent")
    if scenario.background:
        send(payload.with_name("background"))
        time.sleep(3)
    folder = serve(net, net.hosts[-1], payload.parent) if scenario.from_url else payload.parent
    yield None
    base_flags = ["--base", base] if scenario.changed else []
    yield [send(f"{folder}/{name}", *base_flags) for name in scenario.names]


def tcp(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """The product, with `peer --tcp`."""
    return strew(net, payload, "--tcp")


def submit(net: Network, payload: Path, is_second: bool = False) -> Iterator[list[subprocess.Popen] | None]:
    """The file is an application's bundle, and the program on each worker links it into place."""
    binary, keys, address = start_leader(net, "master")
    for host in net.receivers:
        own = ["--name", f"h{host}", "--data-dir", "data", "--cores", 1]
        net.spawn(host, binary, "worker", "--tracker", address, "--key", keys / "peer.pem", *own)
    admin = ["--tracker", address, "--key", keys / "admin.pem"]
    line = [binary, "submit", *admin, "--files", payload, "--executors", len(net.receivers), "--"]
    if net.spawn(0, binary, "workers", *admin, "--wait", len(net.receivers)).wait(timeout=30):
        raise RuntimeError("the workers did not register")
    if is_second and net.spawn(0, *line, "true").wait(timeout=600):
        raise RuntimeError("the first submit failed")
    yield None
    yield [net.spawn(0, *line, "ln", payload.name, "../../../../out/payload")]


def resubmit(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """As `submit`, when the workers have run that bundle before."""
    return submit(net, payload, is_second=True)


def watched(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """As `strew`, while the broadcast's page and the metrics are loaded once a second."""
    steps = strew(net, payload)
    next(steps)
    net.spawn(0, sys.executable, HERE / "viewer.py")
    yield None
    yield from steps


def start_sshd(net: Network) -> str:
    """Each receiver gets one, and has the binary. Returns the command that logs in."""
    binary, key = find_strew(), net.work / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (net.work / "out").mkdir()
    for host in net.receivers:
        (net.home(host) / "sshd_config").write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM yes\n"
            f"SetEnv PATH={os.path.dirname(binary)}:/usr/bin:/bin HOME={net.home(host)}\n"
        )
        # One path must be another folder on each host.
        own = f"mount --bind out {net.work}/out && mount -t tmpfs none /run && mkdir /run/sshd"
        net.spawn(host, "sh", "-c", f"{own} && exec /usr/sbin/sshd -D -e -f $PWD/sshd_config")
    time.sleep(2)
    (net.work / "ssh_config").write_text(
        f"IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    )
    return f"ssh -F {net.work}/ssh_config"


def ssh(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """`send --ssh`, logins included."""
    hosts = ["--ssh", ",".join(map(net.address, net.receivers)), "--ssh-command", start_sshd(net)]
    yield None
    yield [net.spawn(0, find_strew(), "send", payload, *hosts, "--dest", net.work / "out/payload")]


def slurm(net: Network, payload: Path, ships: bool = False) -> Iterator[list[subprocess.Popen] | None]:
    """`send --slurm` in an allocation, its job step included. The nodes see the sender's binary."""
    job = allocate(net, find_strew() if ships else None)
    yield None
    yield [job.run(f"{find_strew()} send {payload} --slurm --zone rack0 --dest {net.work}/out/payload")]


def shipping(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """As `slurm`, where each node needs a copy of the binary."""
    return slurm(net, payload, ships=True)


def sbcast(net: Network, payload: Path) -> Iterator[list[subprocess.Popen] | None]:
    """Slurm's own way. Its file has its name from the start, so it is renamed once it is whole."""
    job, out = allocate(net), net.work / "out"
    yield None
    yield [job.run(f"sbcast {payload} {out}/part; srun mv {out}/part {out}/payload")]


def talk(net: Network, host: int, *argv: object) -> Any:
    """Starts python_host.py, which gets ready and says so before it waits for a line."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return net.spawn(host, sys.executable, "-u", HERE / "python_host.py", *argv, **pipes)


def handle(net: Network, payload: Path) -> Iterator[None]:
    """`strew.broadcast` on the source, and `handle.value` in a Python process on each host."""
    next(strew(net, payload))
    driver = talk(net, 0, "publish", payload, net.address(0), net.work / "keys/peer.pem")
    tasks = [talk(net, host, "read") for host in net.receivers]
    if not all(process.stdout.readline() for process in [driver, *tasks]):
        raise RuntimeError("a host did not start: pip install ./python")
    yield
    print(file=driver.stdin)
    text = driver.stdout.readline()
    for task in tasks:
        task.stdin.write(text)


def spark(net: Network, payload: Path, way: str = "spark") -> Iterator[None]:
    """`sc.broadcast`, read by a task on each host. Each has a Spark worker, and a first job has warmed them up."""
    import pyspark

    java = ["java", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-cp", f"{os.path.dirname(pyspark.__file__)}/jars/*"]
    url = f"spark://{net.address(0)}:7077"
    for host in net.hosts:
        own = {"SPARK_LOCAL_IP": net.address(host), "SPARK_LOCAL_HOSTNAME": net.address(host)}
        own |= {"SPARK_HOME": os.path.dirname(pyspark.__file__), "SPARK_SCALA_VERSION": "2.13"}
        own |= {"SPARK_LOCAL_DIRS": str(net.home(host)), "HOST_HOME": str(net.home(host))}
        own |= {"STREW_PEER_DATA_DIR": str(net.home(host) / "data")}
        role = ["worker.Worker", "-c", 1, "-m", "1g", "-d", "work", url] if host else ["master.Master"]
        net.spawn(host, *java, f"org.apache.spark.deploy.{role[0]}", *role[1:], env=os.environ | own)
    driver = talk(net, 0, way, payload, net.address(0), net.work / "keys/peer.pem", len(net.receivers))
    if not driver.stdout.readline():
        raise RuntimeError(f"Spark did not start: {(net.home(0) / 'log').read_text()[-2000:]}")
    yield
    print(file=driver.stdin)


def spark_handle(net: Network, payload: Path) -> Iterator[None]:
    """The same Spark job, with `strew.broadcast` in place of `sc.broadcast`."""
    next(strew(net, payload))
    yield from spark(net, payload, "spark_handle")


OWN_WAYS = (strew, tcp, watched, ssh, slurm, shipping, handle, submit, resubmit, spark_handle)
CONTENDERS = {way.__name__: way for way in (*OWN_WAYS, sbcast, spark, libtorrent, pipe, http)}
