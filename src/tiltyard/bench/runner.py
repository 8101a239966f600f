"""Measuring cells, one process at a time, in a temporary folder."""

import json
import logging
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tiltyard.bench.matrix import PEER, PROTOCOL, Cell
from tiltyard.bench.peer import peer_config, why_peer_cannot
from tiltyard.bench.report import label_of
from tiltyard.bench.results import Row, RunFailedError, Status, Usage, our_figures, peer_figures
from tiltyard.errors import SettingsError
from tiltyard.plugins import require_installed
from tiltyard.settings.run import Backend, CheckpointSettings, RunSettings, TorchSettings
from tiltyard.unity.child_process import ChildProcess

logger = logging.getLogger(__name__)

_PYTHON = (sys.executable, "-P", "-m")  # -P: no file of the user's can stand in for a library
_LOOK = 0.25  # seconds between readings of the memory
_GRACE = 3.0  # seconds for a trainer to give back its shared memory
_TAIL_LINES = 12
_MEGABYTE = 2**20
# cmd reads a script in its console's code page, which may lack the letters of Python's path.
LAUNCHER_VARIABLES = {"TILTYARD_PYTHON": sys.executable}
_ARGUMENTS = "-P -m tiltyard.bench.player"


class Runner:
    def __init__(self, peer: Path | None, step_ms: float, should_stop: Callable[[], bool]) -> None:
        self._peer = peer
        self._step_ms = step_ms
        self._should_stop = should_stop
        self._device_reasons: dict[tuple[str, int], str | None] = {}

    def measure(self, rows: Sequence[Row], repeats: int, first: int = 0) -> None:
        """The rows from `first` on take turns, so that a slow minute meets them all."""
        for repeat in range(1, repeats + 1):
            for number, row in enumerate(rows[first:], first + 1):
                if row.status is not Status.OK:
                    continue
                self._measure_once(row)
                outcome = f"{row.rates[-1]:,.0f} steps/s" if row.is_measured else row.status.value
                place = f"Repeat {repeat} of {repeats}, row {number} of {len(rows)}"
                logger.info("%s: %s: %s", place, label_of(row, rows), outcome)

    def _measure_once(self, row: Row) -> None:
        if self._should_stop():
            raise KeyboardInterrupt
        with tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            try:
                if reason := self._why_unavailable(row.cell, folder):
                    row.status, row.reason = Status.NA, reason
                elif row.cell.program == PEER:
                    self._run_peer(row, folder)
                else:
                    self._run_ours(row, folder)
            except RunFailedError as error:
                row.status, row.reason = Status.FAILED, str(error)
            except (OSError, ValueError, KeyError) as error:
                row.status, row.reason = Status.FAILED, f"It left no usable figures: {error}"

    def _run_ours(self, row: Row, folder: Path) -> None:
        job, answer, log = folder / "job", folder / "answer", folder / "log"
        command = [*_PYTHON, "tiltyard.bench.trainer", str(job), str(answer)]
        for run_id in ("first", "second"):  # compiling is start-up, but it happens in mid-run
            settings = self._settings(row.cell, folder, run_id)
            job.write_bytes(pickle.dumps(settings))
            usage = run_watched(command, log, self._should_stop)
            outcome = json.loads(answer.read_bytes())
            if "unavailable" in outcome:
                row.status, row.reason = Status.NA, outcome["unavailable"]
                return
            if not compiled_kernels(log):
                break
        run = settings.checkpoint_settings.run_folder
        row.runs.append(our_figures(run, outcome["seconds"], usage))
        row.placement = outcome["placement"]

    def _run_peer(self, row: Row, folder: Path) -> None:
        settings, config = self._settings(row.cell, folder, "peer"), folder / "config.yaml"
        config.write_text(yaml.safe_dump(peer_config(settings)), encoding="utf-8")
        usage = run_watched([str(self._peer), str(config)], folder / "log", self._should_stop)
        row.runs.append(peer_figures(settings.checkpoint_settings.run_folder, usage))

    def _settings(self, cell: Cell, folder: Path, run_id: str) -> RunSettings:
        env = cell.settings.env_settings
        if env.scene and cell.link == PROTOCOL:
            env = env.replace(
                env_path=str(write_launcher(folder, sys.platform)),
                env_args=player_arguments(env.scene, env.env_args or (), self._step_ms),
            )
        run = CheckpointSettings(results_dir=str(folder), run_id=run_id)
        return cell.settings.replace(env_settings=env, checkpoint_settings=run)

    def _why_unavailable(self, cell: Cell, folder: Path) -> str | None:
        settings = cell.settings
        env, device = settings.env_settings, settings.torch_settings.named_device
        learners = settings.distributed_settings.num_learners or 1
        is_on_gpu = device not in (None, "cpu")
        if cell.program == PEER:
            learners = 1
            if reason := why_peer_cannot(settings, cell.link == PROTOCOL):
                return reason
        elif env.num_collectors != "auto" and env.num_collectors > env.num_envs:
            return f"{env.num_collectors} collectors need as many environments, not {env.num_envs}."
        elif is_on_gpu and settings.torch_settings.backend is Backend.FUSED:
            return "The fused back end runs on the CPU only."
        if device is None or not is_on_gpu:
            return None
        if (device, learners) not in self._device_reasons:
            answer = folder / "device"
            command = [*_PYTHON, "tiltyard.bench.runner", device, str(learners), str(answer)]
            run_watched(command, folder / "log", self._should_stop)
            self._device_reasons[device, learners] = json.loads(answer.read_bytes())
        return self._device_reasons[device, learners]


def run_watched(command: Sequence[str], log: Path, should_stop: Callable[[], bool]) -> Usage:
    """Raises KeyboardInterrupt once `should_stop` says so."""
    started, peak = time.perf_counter(), 0
    family: set[psutil.Process] = set()  # the peer's players leave its process group
    variables = (
        os.environ | LAUNCHER_VARIABLES | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    )
    try:
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = ChildProcess(command, env=variables, **streams)
    except OSError as error:
        raise RunFailedError(f"Cannot start {command[0]}: {error}") from None
    process = child.process
    try:
        while process.poll() is None:
            family.update(_descendants(process.pid))
            if should_stop():
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE)
                raise KeyboardInterrupt
            peak = max(peak, _trainer_bytes(process.pid, family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_LOOK)
    finally:
        child.kill()
        for member in family:
            with suppress(psutil.Error):  # psutil also notices an id that was used again
                member.kill()
        process.wait()
    if process.returncode:
        raise RunFailedError(f"It ended with status {process.returncode}.\n{_tail(log)}".rstrip())
    return Usage(time.perf_counter() - started, peak / _MEGABYTE)


def compiled_kernels(log: Path) -> bool:
    return b"[cache] data saved" in log.read_bytes()


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _trainer_bytes(pid: int, family: set[psutil.Process]) -> int:
    """Without the players. Where the system can tell, shared pages count once."""
    members, players, total = set(family), set(), 0
    with suppress(psutil.Error):
        members.add(psutil.Process(pid))
    for member in sorted(members, key=lambda each: each.create_time()):
        with suppress(psutil.Error):
            if member.ppid() in players or "--mlagents-port" in member.cmdline():
                players.add(member.pid)
            elif sys.platform == "linux":
                total += member.memory_full_info().pss
            else:
                total += member.memory_info().rss
    return total


def _tail(log: Path) -> str:
    text = log.read_text(encoding="utf-8", errors="replace")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("[cache]")]
    starts = [index for index, line in enumerate(lines) if line.startswith("Error: ")]
    return "\n".join(lines[min(starts, default=-_TAIL_LINES) :])


def write_launcher(folder: Path, platform: str) -> Path:
    """Returns the value for --env, which needs `LAUNCHER_VARIABLES`. `platform` is as in `sys`."""
    require_installed("grpc", "grpcio", "A scene behind the protocol")
    # BLAS would start a thread for each core in every player.
    if platform == "win32":
        build = script = folder / "Scene.cmd"
        lines = ["@set OPENBLAS_NUM_THREADS=1", f'@"%TILTYARD_PYTHON%" {_ARGUMENTS} %*']
    else:
        build = script = folder / "Scene.x86_64"
        if platform == "darwin":
            build = folder / "Scene.app"
            script = build / "Contents" / "MacOS" / "Scene"
        python = shlex.quote(sys.executable)
        lines = ["#!/bin/sh", "export OPENBLAS_NUM_THREADS=1", f'exec {python} {_ARGUMENTS} "$@"']
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text("\n".join(lines) + "\n")
    script.chmod(0o755)
    return build


def player_arguments(scene: str, options: Sequence[str], step_ms: float) -> tuple[str, ...]:
    words = [word for option in options for word in ("--option", option)]
    return ("--scene", scene, *words, "--step-ms", str(step_ms))


def why_unavailable(device: str, learners: int) -> str | None:
    """Runs in a process of its own, so that the runner holds neither torch nor a GPU."""
    import torch

    from tiltyard.networks.devices import learner_device, require_device

    try:
        require_device(TorchSettings(device=device))
        if torch.device(device).type == "cuda":
            learner_device(device, learners - 1)
    except SettingsError as error:
        return str(error)
    return None


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(why_unavailable(sys.argv[1], int(sys.argv[2]))))
