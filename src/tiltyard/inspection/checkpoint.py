"""The figures of a checkpoint, ours or one of `mlagents-learn`."""

from pathlib import Path

from tiltyard.checkpoints.checkpoint import read_checkpoint
from tiltyard.inspection.figures import Figures, action_figures


def describe(path: Path) -> Figures:
    checkpoint = read_checkpoint(path)
    sensors = checkpoint.spec.observations
    return {
        "kind": "checkpoint",
        "trainer_type": checkpoint.trainer_type.value,
        "step": checkpoint.step,
        "observation_names": [sensor.name for sensor in sensors],
        "observation_shapes": [list(sensor.shape) for sensor in sensors],
        "action_spec": action_figures(checkpoint.spec.actions),
        "reward_signals": list(checkpoint.signals),
        "lessons": checkpoint.lessons,
        "elo": checkpoint.elo,
        "network_settings": checkpoint.network_settings.model_dump(mode="json"),
    }
