"""The config of an environment that is trained without one. It never goes by the name."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from tiltyard.envs.foreign.pool import ForeignPool
from tiltyard.envs.foreign.sensors import PICTURE_SIDE
from tiltyard.settings.behavior import merge
from tiltyard.settings.game import EnvSettings
from tiltyard.settings.network import VisualEncoder
from tiltyard.specs import ObservationKind

_AGENTS = 8  # over all copies: enough to share the cost of a decision
_MORE_LEARNING = {
    "hyperparameters": {"batch_size": 128, "num_epoch": 8, "beta": 0.003},
    "network_settings": {"activation": "swish"},
}
# The others' moves make distant rewards a poor guide.
_SHORTER_SIGHT = {
    "hyperparameters": {"lambd": 0.9},
    "reward_signals": {"extrinsic": {"gamma": 0.95}},
}
_FOR_IMAGES = {
    "hyperparameters": {"learning_rate": 0.0003, "num_epoch": 4},
    "network_settings": {"hidden_units": 256, "activation": "swish"},
}


def default_config(env: EnvSettings) -> dict[str, Any]:
    """This makes one copy of the environment, to look at it."""
    with closing(ForeignPool(env, [0], 0, {})) as pool:
        specs, copies = pool.specs, math.ceil(_AGENTS / pool.agents)
        is_multi_agent = pool.is_multi_agent
    config = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    behavior = config["default_settings"]
    if is_multi_agent:
        behavior = merge(behavior, _SHORTER_SIGHT)
    if is_multi_agent or any(spec.actions.continuous for spec in specs):
        behavior = merge(behavior, _MORE_LEARNING)
    sensors = [sensor for spec in specs for sensor in spec.observations]
    sides = [min(each.shape[1:]) for each in sensors if each.kind is ObservationKind.IMAGE]
    if sides and min(sides) < PICTURE_SIDE:
        encoder = {"vis_encode_type": VisualEncoder.FULLY_CONNECTED.value}
        behavior = merge(behavior, {"network_settings": encoder})
    if sides and max(sides) >= PICTURE_SIDE:
        behavior = merge(behavior, _FOR_IMAGES)
    return {"default_settings": behavior, "env_settings": {"num_envs": copies}}
