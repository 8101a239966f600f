"""One behaviour's checkpoints, models and replay buffer in a run folder."""

import logging
from collections.abc import Iterable, Iterator

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.checkpoint import Checkpoint, encode, read_newest
from tiltyard.checkpoints.disk import explaining, write_file
from tiltyard.checkpoints.folder import RunFolder, best_model
from tiltyard.checkpoints.replay import read_replay, write_replay
from tiltyard.checkpoints.seal import seal_if_whole
from tiltyard.checkpoints.status import entry
from tiltyard.experience.rollout import Rollout

logger = logging.getLogger(__name__)


class CheckpointStore:
    """Every save writes checkpoint.pt first and the status last. Failures are CheckpointErrors.

    A `model` is None for an actor that has no ONNX form.
    """

    def __init__(self, folder: RunFolder, behavior: str, keep: int) -> None:
        self._status = folder.status
        self._directory = folder.behavior_dir(behavior)
        self._behavior = behavior
        self._keep = keep

    def save_resumable(self, checkpoint: Checkpoint) -> None:
        self._save_latest(checkpoint)
        self._status.write()

    def save_numbered(
        self, checkpoint: Checkpoint, model: bytes | None, reward: float | None
    ) -> None:
        self._save_pair(checkpoint, model, reward)
        self._status.write()

    def save_final(self, checkpoint: Checkpoint, model: bytes | None, reward: float | None) -> None:
        self._save_pair(checkpoint, model, reward)
        step, final = int(checkpoint.step), layout.final_model(self._directory)
        state = layout.numbered(self._directory, step, ".pt")
        if model is None:
            with explaining("delete", final):
                final.unlink(missing_ok=True)  # a copy from before a resume would pass for this one
        else:
            write_file(final, model)
            logger.info("Copied %s to %s.", state.with_suffix(".onnx"), final)
        listed = entry(step, state if model is None else final, state, reward)
        self._status.set_final(self._behavior, listed)
        self._status.write()

    def save_best(self, model: bytes | Checkpoint, reward: float) -> None:
        """A checkpoint stands in for an ONNX file."""
        path = best_model(self._directory, ".pt" if isinstance(model, Checkpoint) else ".onnx")
        if path.exists() and not self._status.has_had_best(self._behavior):  # the user's own
            with explaining("copy", path):
                write_file(path.with_stem(f"{path.stem}-earlier"), path.read_bytes())
        write_file(path, encode(model)[0] if isinstance(model, Checkpoint) else model)
        self._status.set_best_reward(self._behavior, reward)
        self._status.write()

    @property
    def best_reward(self) -> float | None:
        """That of the last `save_best`, also before a resume. Deleting the model forgets it."""
        is_kept = any(best_model(self._directory, suffix).exists() for suffix in (".onnx", ".pt"))
        return self._status.best_reward(self._behavior) if is_kept else None

    def load(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if the behaviour never had one."""
        return read_newest(layout.trained_dir(self._directory.parent, self._behavior))

    def save_replay(self, rollouts: Iterable[Rollout]) -> None:
        write_replay(self._directory / layout.REPLAY, rollouts)

    def load_replay(self) -> Iterator[Rollout]:
        return read_replay(self._directory / layout.REPLAY)

    def _save_latest(self, checkpoint: Checkpoint) -> bytes:
        latest = self._directory / layout.LATEST
        # A copy, not a rename, so that checkpoint.pt exists at every moment.
        with explaining("read", latest):
            if latest.exists() and seal_if_whole(latest):
                write_file(self._directory / layout.PREVIOUS, latest.read_bytes())
        data, seal = encode(checkpoint)  # only now, so that the two are never in memory together
        write_file(latest, data)
        self._status.take_lessons(seal)
        if checkpoint.elo is not None:
            self._status.set_elo(self._behavior, checkpoint.elo)
        return data

    def _save_pair(self, checkpoint: Checkpoint, model: bytes | None, reward: float | None) -> None:
        step = int(checkpoint.step)
        state_path = layout.numbered(self._directory, step, ".pt")
        model_path = layout.numbered(self._directory, step, ".onnx")
        write_file(state_path, self._save_latest(checkpoint))
        if model is None:
            model_path = state_path
            logger.info("Saved %s", state_path)
        else:
            write_file(model_path, model)
            logger.info("Exported %s", model_path)
        listed = entry(step, model_path, state_path, reward)
        for old_step in self._status.list_checkpoint(self._behavior, listed, self._keep):
            self._delete_pair(old_step)

    def _delete_pair(self, step: int) -> None:
        # By step, never by the listed paths, which may lead into the run that this is a copy of.
        for suffix in (".pt", ".onnx"):
            path = layout.numbered(self._directory, step, suffix)
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                logger.warning("Cannot delete the old checkpoint %s: %s.", path, error.strerror)
