"""Builds the wheel with maturin, and adds the `strew` command to it.

STREW_WHEEL_BINARY names a binary that has been built already.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import build_editable, get_requires_for_build_editable, get_requires_for_build_wheel

__all__ = ["build_editable", "build_wheel", "get_requires_for_build_editable", "get_requires_for_build_wheel"]

HERE = Path(__file__).resolve().parent
# maturin takes what is in here by the folder's name, and pip puts `scripts` on the path.
DATA = HERE / "strew._native.data"


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    raise RuntimeError("the wheel is built from the whole repository, so there is no source archive; ask for a wheel")


def build_command() -> str:
    line = ["cargo", "build", "--locked", "--release", "--package", "strew", "--message-format=json-render-diagnostics"]
    messages = subprocess.check_output(line, cwd=HERE, env=os.environ | {"CARGO_PROFILE_RELEASE_STRIP": "symbols"})
    return next(path for message in messages.splitlines() if (path := json.loads(message).get("executable")))


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    binary = os.environ.get("STREW_WHEEL_BINARY") or build_command()
    (DATA / "scripts").mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(binary, DATA / "scripts/strew")
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        shutil.rmtree(DATA)
