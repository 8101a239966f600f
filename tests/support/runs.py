"""Whole runs of the trainer, in this process or as a command."""

import contextlib
import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from tests.support.builds import ROOT, wait_until
from tiltyard.checkpoints.loading import read_newest
from tiltyard.launch.run import run_training
from tiltyard.settings.behavior import merge
from tiltyard.settings.load import load_settings

_PRESS_CTRL_C = """
import ctypes, signal, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])), ctypes.WinError()
kernel.SetConsoleCtrlHandler(None, True)  # it reaches this process too
assert kernel.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0), ctypes.WinError()
"""
SMALL = {
    "trainer_type": "ppo",
    "hyperparameters": {"batch_size": 32, "buffer_size": 256},
    "network_settings": {"hidden_units": 16, "normalize": True},
    "time_horizon": 8,
    "summary_freq": 500,
    "max_steps": 1500,
}
SAC = {"trainer_type": "sac", "hyperparameters": {"buffer_size": 5000, "steps_per_update": 20}}
ENDLESS = {"max_steps": 10**9}


def config(*changes, **sections):
    behavior = SMALL
    for change in changes:
        behavior = merge(behavior, change)
    return {"default_settings": behavior, **sections}


class Results:
    """The run folder `run` under a test's directory."""

    def __init__(self, directory: Path):
        self.directory = directory
        self.path = directory / "run"

    def train(self, source, env="scene:ball", **flags):
        flags = {"results_dir": str(self.directory), "run_id": "run", "seed": 1, **flags}
        run_training(load_settings(source, {"env_path": env, **flags} if env else flags))

    @contextlib.contextmanager
    def command(self, source, *flags, on=None, command="train"):
        """`tiltyard train` in a process, perhaps `on` a machine of a cluster."""
        (self.directory / "config.yaml").write_text(yaml.safe_dump(source))
        place = ["--results-dir", self.directory, "--run-id", "run"]
        words = ["-m", "tiltyard", command, self.directory / "config.yaml", *place, *flags]
        prefix = on.prefix if on else ()
        with (
            (self.directory / "output.txt").open("w") as output,
            subprocess.Popen(
                [*prefix, sys.executable, "-u", *map(str, words)],
                stdout=output,
                stderr=output,
                cwd=ROOT,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # a console of its own
            ) as process,
        ):
            try:
                yield process
            finally:
                for child in descendants(process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()

    @property
    def output(self):
        return (self.directory / "output.txt").read_text()

    def wait_for(self, text, times=1):
        try:
            wait_until(lambda: self.output.count(text) >= times, 120)
        except AssertionError:
            raise AssertionError(f"{text!r} never came in:\n{self.output}") from None

    def checkpoint(self, behavior="Ball"):
        return read_newest(self.path / behavior)

    def column(self, tag, behavior="Ball"):
        with (self.path / behavior / "stats.csv").open(newline="") as table:
            return [float(row[tag]) for row in csv.DictReader(table) if row.get(tag)]

    def log(self, name):
        return json.loads((self.path / "run_logs" / f"{name}.json").read_text())

    def models(self):
        return sorted(path.stem for path in self.path.glob("*.onnx") if "-best" not in path.name)


def ask_to_stop(process, number=signal.SIGTERM):
    """Windows has no signals to send. There, press Ctrl-C in its console."""
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(number)


def descendants(process):
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def spawned(process):
    """Its collectors and learners."""
    found = []
    for child in descendants(process):
        with contextlib.suppress(psutil.Error, OSError):  # one that is only just starting
            found += [child] * ("spawn_main" in " ".join(child.cmdline()))
    return found
