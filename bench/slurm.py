"""A real Slurm in the lab. Host 0 is the controller and the login node, and a job has all the other hosts."""

import os
import subprocess
import time
from dataclasses import dataclass

from network import Network


@dataclass
class Job:
    net: Network
    environment: dict[str, str]

    def run(self, script: str) -> subprocess.Popen:
        """Runs on the login node, as in the shell that salloc gives."""
        return self.net.spawn(0, "sh", "-ec", script, env=self.environment)


def allocate(net: Network, hidden: str | None = None) -> Job:
    """`net.work / "out"` is each node's own `out`. The nodes cannot see the file `hidden`."""
    work = net.work
    settings = [
        "ClusterName=lab",
        f"SlurmctldHost={os.uname().nodename.split('.')[0]}({net.address(0)})",
        f"AuthInfo=socket={work}/munge",
        f"StateSaveLocation={work}/state",
        f"SlurmctldPidFile={work}/pid",
        f"SlurmdPidFile={work}/%n/pid",
        f"SlurmdSpoolDir={work}/%n/spool",
        "ProctrackType=proctrack/linuxproc",
        "TaskPlugin=task/none",
        "SlurmdParameters=config_overrides",
        # sbcast gives up after this long without an answer, which on slow links is soon.
        "MessageTimeout=100",
        "TopologyPlugin=topology/tree",
        "PartitionName=all Nodes=ALL Default=YES",
        *(f"NodeName=h{host} NodeAddr={net.address(host)} RealMemory=1000" for host in net.receivers),
    ]
    racks: dict[str, list[str]] = {}
    for host in net.receivers:
        racks.setdefault(f"rack{net.scenario.hosts[host].rack}", []).append(f"h{host}")
    switches = [f"SwitchName={rack} Nodes={','.join(nodes)}" for rack, nodes in racks.items()]
    (work / "slurm.conf").write_text("\n".join(settings) + "\n")
    (work / "topology.conf").write_text("\n".join([*switches, f"SwitchName=core Switches={','.join(racks)}\n"]))
    (work / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (work / "munge.key").touch(0o600)
    (work / "munge.key").write_bytes(os.urandom(128))
    for folder in ("state", "out", *(f"h{host}/spool" for host in net.receivers)):
        (work / folder).mkdir()

    job = Job(net, {"PATH": "/usr/sbin:/usr/bin:/bin", "HOME": str(work), "SLURM_CONF": f"{work}/slurm.conf"})
    job.run(f"munged -F -f --key-file={work}/munge.key --socket={work}/munge --pid-file=munge.pid --seed-file=seed")
    while not (work / "munge").exists():
        time.sleep(0.05)
    job.run("slurmctld -D")
    time.sleep(1)
    hide = f"mount --bind /dev/null {hidden}" if hidden else "true"
    for host in net.receivers:
        script = f"mount --bind out {work}/out && {hide} && exec slurmd -D -N h{host}"
        net.spawn(host, "sh", "-c", script, env=job.environment)
    job.run(f"salloc --nodes={len(net.receivers)} sh -c 'srun true && env >env.part && mv env.part env && sleep 1d'")
    deadline = time.monotonic() + 60
    while not (net.home(0) / "env").exists():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Slurm did not start: {(net.home(0) / 'log').read_text()[-2000:]}")
        time.sleep(0.05)
    job.environment = dict(line.split("=", 1) for line in (net.home(0) / "env").read_text().splitlines())
    return job
