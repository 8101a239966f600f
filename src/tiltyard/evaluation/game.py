"""Starting the game that saved models play, as often as a comparison needs."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.run_folder import TrainingStatus
from tiltyard.curriculum import Curriculum
from tiltyard.envs.configs import game_of
from tiltyard.envs.pool import EnvPool, open_pool
from tiltyard.evaluation.models import run_around
from tiltyard.files import log_folder
from tiltyard.settings.document import read_document
from tiltyard.settings.load import load_settings

logger = logging.getLogger(__name__)


class Game:
    """Each start has the same seed, and the environment parameters of the model's run.

    The Editor and attached players cannot be started again, so they are only reset. So is a `pool`
    that the caller has opened, which keeps its own parameters and is never closed here.
    """

    def __init__(self, model: Path, flags: Mapping[str, Any], pool: EnvPool | None = None) -> None:
        if "env_path" in flags:
            flags = {**flags, "env_path": game_of(flags["env_path"])}
        parameters, lessons = _curriculum_of(None if pool else run_around(model))
        written = {"default_settings": {}, "environment_parameters": parameters}
        settings = load_settings(written, flags)
        self.env, self._engine = settings.env_settings, settings.engine_settings
        self.seed = secrets.randbelow(2**30) if self.env.seed == -1 else self.env.seed
        seeded = settings.with_sampler_seeds(self.seed).environment_parameters or {}
        self._curriculum = Curriculum(seeded, lessons)
        self._curriculum.announce()
        self._kept = pool
        self._stack = ExitStack()

    @property
    def repeats(self) -> bool:
        """Whether every start is from the seed."""
        return not (self._kept or self.env.uses_editor or self.env.attach)

    def generators(self) -> list[np.random.Generator]:
        """For acting, and for choosing episodes. A scene draws from the seed itself."""
        return np.random.default_rng(self.seed).spawn(2)

    @contextmanager
    def start(self, render: bool = False) -> Iterator[EnvPool]:
        if self.repeats:
            with self._open(render) as pool:
                yield pool
            return
        if self._kept:
            self._kept.reset()
        else:
            self._kept = self._stack.enter_context(self._open(render))
        yield self._kept

    def __enter__(self) -> "Game":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @contextmanager
    def _open(self, render: bool) -> Iterator[EnvPool]:
        env, parameters = self.env, self._curriculum.samplers()
        ids = range(env.environments)
        with log_folder() as logs:
            pool = open_pool(env, self._engine, ids, self.seed, logs, parameters, render=render)
            with closing(pool):
                yield pool


def _curriculum_of(run: Path | None) -> tuple[Any, dict[str, int]]:
    """A run's environment parameters as written, and the lessons that it reached."""
    if run is None:
        return None, {}
    path = run / layout.CONFIGURATION
    written = read_document(path)
    status = TrainingStatus(run / layout.STATUS)
    status.read()
    parameters = written.get("environment_parameters") if isinstance(written, dict) else None
    if parameters:
        logger.info("Using the environment parameters of %s.", path)
    return parameters, status.lessons
