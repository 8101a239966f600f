"""One behaviour's files: what it starts from, and what it leaves."""

import logging
from contextlib import closing

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.export.layers import NoOnnxFormError
from tiltyard.export.model import export_onnx
from tiltyard.runtime.leader import Leader
from tiltyard.runtime.learner_state import checkpoint_of
from tiltyard.settings.hyperparameters import SACSettings

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: CheckpointStore, leader: Leader) -> None:
        self._store = store
        self._leader = leader
        self._has_onnx_form = True
        hyper = leader.learner.setup.settings.hyperparameters
        self._keeps_replay = isinstance(hyper, SACSettings) and hyper.save_replay_buffer

    def warn_if_no_onnx_form(self) -> None:
        if self._leader.learner.algorithm.model.actor.body.own:
            self._model()

    def load_replay(self) -> None:
        leader, steps = self._leader, 0
        for rollout in self._store.load_replay() if self._keeps_replay else ():
            if rollout.rows.dtype != leader.learner.algorithm.buffer.rows.dtype:
                logger.warning("The saved replay buffer of %r no longer fits it.", leader.name)
                return
            leader.deal(rollout)
            steps += rollout.steps
        if steps:
            logger.info("Loaded %d steps into the replay buffer of %r.", steps, leader.name)

    def save_resumable(self, checkpoint: Checkpoint) -> None:
        self._store.save_resumable(checkpoint)

    def save_with_model(self, checkpoint: Checkpoint, reward: float | None, final: bool) -> None:
        save = self._store.save_final if final else self._store.save_numbered
        save(checkpoint, self._model(), reward)

    def save_if_best(self, score: float, step: int) -> None:
        best = self._store.best_reward
        if best is None or score > best:
            self._store.save_best(self._model() or checkpoint_of(self._leader, step, {}), score)

    def save_replay(self) -> None:
        if self._keeps_replay:
            with closing(self._leader.replay()) as rollouts:
                self._store.save_replay(rollouts)

    def _model(self) -> bytes | None:
        if not self._has_onnx_form:
            return None
        learner = self._leader.learner
        try:
            return export_onnx(learner.algorithm.model.actor, learner.setup.normalizer)
        except NoOnnxFormError as obstacle:
            self._has_onnx_form = False
            logger.warning(
                "%s So %r will save checkpoints but no ONNX file, and Unity cannot run it. "
                "`tiltyard eval` and load_policy can.",
                obstacle,
                self._leader.name,
            )
            return None
