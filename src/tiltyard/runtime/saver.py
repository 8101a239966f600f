"""One behaviour's files: what it starts from, and what it leaves."""

import logging
from contextlib import closing

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.runtime.leader import Leader
from tiltyard.settings.hyperparameters import SACSettings

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: CheckpointStore, leader: Leader) -> None:
        self._store = store
        self._leader = leader
        self._best = store.best_reward
        hyper = leader.learner.setup.settings.hyperparameters
        self._keeps_replay = isinstance(hyper, SACSettings) and hyper.save_replay_buffer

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

    def save_if_best(self, score: float | None) -> None:
        if score is not None and (self._best is None or score > self._best):
            self._store.save_best(self._model(), score)
            self._best = score

    def forget_best(self) -> None:
        """Scores from now on do not compare with the earlier ones."""
        self._best = None

    def save_replay(self) -> None:
        if self._keeps_replay:
            with closing(self._leader.replay()) as rollouts:
                self._store.save_replay(rollouts)

    def _model(self) -> bytes:
        from tiltyard.export.model import export_onnx  # onnx would delay the first action

        learner = self._leader.learner
        return export_onnx(learner.algorithm.model.actor, learner.setup.normalizer)
