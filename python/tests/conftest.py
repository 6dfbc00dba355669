"""A tracker and two peers on loopback. STREW names the binary."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

STREW = shutil.which(os.environ.get("STREW", Path(__file__).parents[2] / "target/debug/strew"))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons = folder, {}
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("STREW_")}
        self.env |= dict.fromkeys(["XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "TMPDIR"], str(folder))
        (folder / "strew.env").write_text("")

    def start(self):
        assert STREW, "run `cargo build`, or set STREW"
        subprocess.run([STREW, "init", self.folder / "keys"], check=True)
        self.daemon("tracker", "tracker --key keys/tracker.pem")
        line = wait_until(lambda: self.log("tracker").partition("listening on ")[2].rpartition("\n")[0])
        self.address = line.split()[0]
        for name in ["n1", "n2"]:
            self.daemon(name, f"peer --key keys/peer.pem --tracker {self.address} --name {name}")
            wait_until(lambda name=name: "joined" in self.log(name))

    def daemon(self, name, line):
        with open(self.folder / f"{name}.log", "w") as log:
            self.daemons[name] = subprocess.Popen(
                [STREW, *line.split(), "--data-dir", name, "--host", "127.0.0.1", "--port", "0", "--no-webui"],
                cwd=self.folder,
                stderr=log,
                env=self.env | {"XDG_RUNTIME_DIR": str(self.folder / name)},
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def spawn(self, node, code):
        """Runs a program on a node. Without one, it has an admin key and no daemon."""
        own = {"STREW_TRACKER": self.address, "STREW_KEY": str(self.folder / "keys/admin.pem")}
        if node:
            own = {"STREW_PEER_DATA_DIR": str(self.folder / node)}
        source = "import os, pickle, numpy, pytest, strew\n" + textwrap.dedent(code)
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, "-uc", source], cwd=self.folder, env=self.env | own, text=True, **pipes
        )

    def run(self, node, code):
        with self.spawn(node, code) as program:
            try:
                output, _ = program.communicate(timeout=240)
            finally:
                program.kill()
        assert program.returncode == 0
        return output.strip()


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    try:
        cluster.start()
        yield cluster
    finally:
        for daemon in cluster.daemons.values():
            daemon.kill()
            daemon.wait()
