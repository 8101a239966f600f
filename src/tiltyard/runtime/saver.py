"""One behaviour's files: what it starts from, and what it leaves."""

import logging

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.runtime.learner import Learner
from tiltyard.settings.hyperparameters import SACSettings

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: CheckpointStore, learner: Learner) -> None:
        self._store = store
        self._learner = learner
        hyper = learner.setup.settings.hyperparameters
        self._keeps_replay = isinstance(hyper, SACSettings) and hyper.save_replay_buffer

    def load_replay(self) -> None:
        saved = self._store.load_replay() if self._keeps_replay else None
        if saved is None:
            return
        buffer, name = self._learner.algorithm.buffer, self._learner.name
        if saved["rows"].dtype != buffer.rows.dtype:
            logger.warning("The saved replay buffer of %r no longer fits its sensors.", name)
            return
        buffer.load(saved)
        logger.info("Loaded %d steps into the replay buffer of %r.", len(buffer), name)

    def save_resumable(self, checkpoint: Checkpoint) -> None:
        self._store.save_resumable(checkpoint)
        self._save_replay()

    def save_with_model(self, checkpoint: Checkpoint, reward: float | None, final: bool) -> None:
        from tiltyard.export.model import export_onnx  # onnx would delay the first action

        learner = self._learner
        model = export_onnx(learner.algorithm.model.actor, learner.setup.normalizer)
        (self._store.save_final if final else self._store.save_numbered)(checkpoint, model, reward)
        self._save_replay()

    def _save_replay(self) -> None:
        if self._keeps_replay:
            self._store.save_replay(self._learner.algorithm.buffer.state())
