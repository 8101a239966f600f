"""The test player as a build, as an Editor, or as a player that the user starts."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

_PLAYER = (sys.executable, "-m", "tests.support.player")
_VARIABLES = {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}


def make_build(folder: Path) -> Path:
    """A path for --env. The options of `player.py` go in --env-args."""
    if os.name == "nt":
        build = folder / "Game.cmd"
        lines = [f"@set {name}={value}" for name, value in _VARIABLES.items()]
        lines.append(f"@{subprocess.list2cmdline(_PLAYER)} %*")
    else:
        build = folder / "Game.x86_64"
        lines = [f"export {name}={shlex.quote(value)}" for name, value in _VARIABLES.items()]
        lines = ["#!/bin/sh", *lines, f'exec {shlex.join(_PLAYER)} "$@"']
    build.write_text("\n".join(lines) + "\n")
    build.chmod(0o755)
    return build


@contextlib.contextmanager
def running_player(port: int, *options: object):
    """Press Play in an Editor, or start a player to attach. `--quit-after N` presses Stop."""
    command = [*_PLAYER, "--mlagents-port", str(port), *map(str, options)]
    with subprocess.Popen(command, env=os.environ | _VARIABLES) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_report(path: Path, event: str) -> list[dict]:
    """The lines of one kind in a `--report` file: start, welcome, orders, crash, hang or end."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if line["event"] == event]


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds: float = 30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
