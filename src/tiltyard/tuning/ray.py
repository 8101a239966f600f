"""Trials on the user's Ray cluster. Run folders travel as archives, so no disk need be shared."""

import io
import os
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from tiltyard.launch.ray import build_for_nodes, checked_nodes, connect, require_room
from tiltyard.settings.run import RunSettings
from tiltyard.tuning.trial import Job, Message, Outcome
from tiltyard.tuning.workers import Deliver, LocalWorker

_SHORTEST_PATIENCE = 60  # seconds
_CLOSING_SECONDS = 5


@contextmanager
def ray_workers(
    settings: RunSettings, address: str, jobs: int | None, trials: int
) -> Iterator[list["RayWorker"]]:
    """Without `jobs`, as many as the cluster holds."""
    env, computing = settings.env_settings, settings.torch_settings
    build = build_for_nodes(env)
    learners = settings.distributed_settings.num_learners or 1
    cpus = max((computing.threads or 1) * learners, env.num_envs if env.is_unity else 1)
    gpus = learners if (computing.named_device or "").startswith("cuda") else 0
    connect(address)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        nodes = checked_nodes(build, some_may_be_lost=False)
        room = sum(min(n.cpus // cpus, n.gpus // gpus if gpus else n.cpus) for n in nodes)
        count = min(jobs or max(room, 1), trials)
        require_room(nodes, [{"CPU": cpus, "GPU": gpus}] * count, f"{count} trials (--jobs)")
        workers = [RayWorker(cpus, gpus, build) for _ in range(count)]
        for worker in workers:
            stack.callback(worker.close)
        yield workers


class RayWorker:
    """When its node is lost, the trial fails, and the next one gets another actor."""

    def __init__(self, cpus: int, gpus: int, build: str | None) -> None:
        self._cpus = cpus
        self._build = build
        self._class = ray.remote(WorkerActor).options(
            num_cpus=cpus, num_gpus=gpus, max_concurrency=2, scheduling_strategy="SPREAD"
        )
        self._actor: Any = self._class.remote(str(Path.cwd()))
        self._reader: threading.Thread | None = None

    def start(self, job: Job, deliver: Deliver) -> None:
        self._actor = self._actor or self._class.remote(str(Path.cwd()))
        settings = job.settings
        if self._build:
            env = settings.env_settings.replace(env_path=self._build)
            settings = settings.replace(env_settings=env)
        job = replace(job, settings=settings, cores=self._cpus)
        arguments = (self._actor, job, deliver)
        self._reader = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._reader.start()

    def answer(self, goes_on: bool) -> None:
        if actor := self._actor:
            actor.answer.remote(goes_on)

    def close(self) -> None:
        if actor := self._actor:
            ray.wait([actor.close.remote()], timeout=_CLOSING_SECONDS)
            ray.kill(actor)
        if self._reader:
            self._reader.join(_CLOSING_SECONDS)

    def _run(self, actor: Any, job: Job, deliver: Deliver) -> None:
        patience = max(job.settings.env_settings.timeout_wait, _SHORTEST_PATIENCE)
        try:
            ray.get(actor.start.remote(job, job.opponent and _pack(job.opponent)), timeout=patience)
            while True:
                message = ray.get(actor.next_message.remote(1), timeout=patience)
                if isinstance(message, Outcome):
                    break
                if message:
                    deliver(message)
            archive = ray.get(actor.take_run.remote(), timeout=patience)
            _unpack(archive, job.settings.checkpoint_settings.run_folder.parent)
        except (RayError, OSError) as error:
            ray.kill(actor)
            self._actor = None
            failure = f"It was lost with its Ray actor or node: {str(error).strip()[:200]}"
            if isinstance(error, GetTimeoutError):
                failure = f"Ray had no room for it, or its node was silent, for {patience} s."
            message = Outcome(failure=failure, blames_setup=True)
        deliver(message)


class WorkerActor:
    def __init__(self, directory: str) -> None:
        with suppress(OSError):  # where the node has it, the config's relative paths hold
            os.chdir(directory)
        self._scratch = Path(tempfile.mkdtemp(prefix="tiltyard-"))
        self._outbox: SimpleQueue[Message] = SimpleQueue()
        self._worker = LocalWorker()

    def start(self, job: Job, opponent: bytes | None) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        options = job.settings.checkpoint_settings.replace(results_dir=str(self._scratch / "runs"))
        self._run = options.run_folder
        job = replace(job, settings=job.settings.replace(checkpoint_settings=options))
        if job.opponent and opponent:
            _unpack(opponent, self._scratch / "opponent")
            job = replace(job, opponent=self._scratch / "opponent" / job.opponent.name)
        self._worker.start(job, self._outbox.put)

    def answer(self, goes_on: bool) -> None:
        self._worker.answer(goes_on)

    def next_message(self, seconds: float) -> Message | None:
        """It answers even while the trial is silent, which shows that its node is there."""
        try:
            return self._outbox.get(timeout=seconds)
        except Empty:
            return None

    def take_run(self) -> bytes:
        return _pack(self._run)

    def close(self) -> None:
        self._worker.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _pack(path: Path) -> bytes:
    """A file or a folder, under its own name."""
    with io.BytesIO() as stream:
        with zipfile.ZipFile(stream, "w", strict_timestamps=False) as archive:
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                archive.write(file, file.relative_to(path.parent))
        return stream.getvalue()


def _unpack(data: bytes, directory: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(directory)
