"""Measuring cells, one process at a time, in a temporary folder."""

import json
import logging
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from tiltyard.bench.figures import our_figures, peer_figures
from tiltyard.bench.launcher import player_arguments, write_launcher
from tiltyard.bench.matrix import PEER, PROTOCOL, Cell
from tiltyard.bench.peer import peer_config, why_peer_cannot
from tiltyard.bench.processes import RunFailedError, compiled_kernels, run_watched
from tiltyard.bench.rows import Row, Status
from tiltyard.bench.table import label_of
from tiltyard.settings.computing import Backend
from tiltyard.settings.run import CheckpointSettings, RunSettings

logger = logging.getLogger(__name__)

_PYTHON = (sys.executable, "-P", "-m")  # -P: no file of the user's can stand in for a library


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
            command = [*_PYTHON, "tiltyard.bench.devices", device, str(learners), str(answer)]
            run_watched(command, folder / "log", self._should_stop)
            self._device_reasons[device, learners] = json.loads(answer.read_bytes())
        return self._device_reasons[device, learners]
