"""The figures of a checkpoint, ours or one of `mlagents-learn`."""

import logging
from pathlib import Path

from tiltyard.checkpoints.checkpoint import read_checkpoint
from tiltyard.errors import CheckpointError
from tiltyard.inspection.figures import Figures, action_figures
from tiltyard.runtime.saved_actor import load_actor

logger = logging.getLogger(__name__)


def describe(path: Path) -> Figures:
    checkpoint = read_checkpoint(path)
    sensors, network = checkpoint.spec.observations, checkpoint.network_settings
    if checkpoint.is_from_ml_agents:
        try:
            actor, _ = load_actor(path)
            sensors, network = actor.spec.observations, actor.settings
        except CheckpointError as unknown_sensors:
            logger.warning("%s", unknown_sensors)
    return {
        "kind": "checkpoint",
        "producer": "mlagents-learn" if checkpoint.is_from_ml_agents else "tiltyard",
        "trainer_type": checkpoint.trainer_type.value,
        "step": checkpoint.step,
        "observation_names": [sensor.name for sensor in sensors] or None,
        "observation_shapes": [list(sensor.shape) for sensor in sensors] or None,
        "action_spec": action_figures(checkpoint.spec.actions),
        "reward_signals": list(checkpoint.signals),
        "lessons": checkpoint.lessons,
        "elo": checkpoint.elo,
        "network_settings": network.model_dump(mode="json"),
    }
