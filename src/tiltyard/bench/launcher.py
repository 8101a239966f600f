"""The player as a file that trainers take for a Unity build."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_COMMAND = (sys.executable, "-P", "-m", "tiltyard.bench.player")


def write_launcher(folder: Path, platform: str) -> Path:
    """Returns the value for --env. `platform` is a value of `sys.platform`."""
    # BLAS would start a thread for each core in every player.
    if platform == "win32":
        build = script = folder / "Scene.cmd"
        lines = ["@set OPENBLAS_NUM_THREADS=1", f"@{subprocess.list2cmdline(_COMMAND)} %*"]
    else:
        build = script = folder / "Scene.x86_64"
        if platform == "darwin":
            build = folder / "Scene.app"
            script = build / "Contents" / "MacOS" / "Scene"
        lines = ["#!/bin/sh", "export OPENBLAS_NUM_THREADS=1", f'exec {shlex.join(_COMMAND)} "$@"']
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text("\n".join(lines) + "\n")
    script.chmod(0o755)
    return build


def player_arguments(scene: str, options: Sequence[str], step_ms: float) -> tuple[str, ...]:
    words = [word for option in options for word in ("--option", option)]
    return ("--scene", scene, *words, "--step-ms", str(step_ms))
