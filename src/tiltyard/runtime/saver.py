"""One behaviour's files: what it starts from, and what it leaves."""

import logging
from contextlib import closing
from copy import deepcopy

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.maths.normalizer import Normalizer
from tiltyard.networks.network import Actor
from tiltyard.runtime.leader import Leader
from tiltyard.runtime.learner_state import checkpoint_of
from tiltyard.settings.hyperparameters import SACSettings

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: CheckpointStore, leader: Leader) -> None:
        self._store = store
        self._leader = leader
        self._has_onnx_form = True
        self._best: tuple[float, Actor, Normalizer] | None = None  # not yet written
        hyper = leader.learner.setup.settings.hyperparameters
        self._keeps_replay = isinstance(hyper, SACSettings) and hyper.save_replay_buffer

    def warn_if_no_onnx_form(self) -> None:
        if self._leader.learner.algorithm.model.actor.body.own:
            self._model(*self._present())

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
        save(checkpoint, self._model(*self._present()), reward)

    def keep_if_best(self, score: float, step: int) -> None:
        """It is written by the next `save_best`, so that no summary waits for an export."""
        best = self._best[0] if self._best else self._store.best_reward
        if best is not None and score <= best:
            return
        if self._has_onnx_form:
            self._best = (score, *deepcopy(self._present()))
        else:
            self._store.save_best(checkpoint_of(self._leader, step, {}), score)

    def save_best(self) -> None:
        if self._best and (model := self._model(*self._best[1:])):
            self._store.save_best(model, self._best[0])
        self.forget_best()

    def forget_best(self) -> None:
        self._best = None

    def save_replay(self) -> None:
        if self._keeps_replay:
            with closing(self._leader.replay()) as rollouts:
                self._store.save_replay(rollouts)

    def _present(self) -> tuple[Actor, Normalizer]:
        learner = self._leader.learner
        return learner.algorithm.model.actor, learner.setup.normalizer

    def _model(self, actor: Actor, normalizer: Normalizer) -> bytes | None:
        # onnx takes a second to import, which would delay the first action.
        from tiltyard.export.layers import NoOnnxFormError
        from tiltyard.export.model import export_onnx

        if not self._has_onnx_form:
            return None
        try:
            return export_onnx(actor, normalizer)
        except NoOnnxFormError as obstacle:
            self._has_onnx_form = False
            logger.warning(
                "%s So %r will save checkpoints but no ONNX file, and Unity cannot run it. "
                "`tiltyard eval` and load_policy can.",
                obstacle,
                self._leader.name,
            )
            return None
