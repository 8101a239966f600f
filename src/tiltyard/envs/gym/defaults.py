"""The tuned settings of a Gymnasium or PettingZoo environment, to which a config adds."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from tiltyard.envs.gym.making import read_name
from tiltyard.envs.gym.pool import GymPool
from tiltyard.envs.gym.spaces import PICTURE_SIDE
from tiltyard.settings.behavior import BehaviorSettings, for_trainer, merge, trainer_of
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


def with_defaults(written: dict[str, Any], env: EnvSettings, may_import: bool) -> dict[str, Any]:
    """A config, laid over the tuned settings."""
    defaults, listed = written.get("default_settings"), written.get("behaviors", {})
    if not isinstance(listed, dict):
        return written  # validation reports it
    entries = [*listed.values(), *([] if defaults is None else [defaults])]
    if not all(isinstance(keys, dict) for keys in entries):
        return written
    if entries and all(keys.keys() >= BehaviorSettings.model_fields.keys() for keys in entries):
        return written  # as a run saved it, so even a signal that it lacks is meant
    _, module, _ = read_name(env.env_path or "")
    tuned, copies = _tuned_for(env) if may_import or not module else (_for_any_game(), _AGENTS)
    written = merge({"env_settings": {"num_envs": copies}}, written)
    if listed and defaults is None:  # a misspelt name must stay an error
        return written | {"behaviors": {n: _over(tuned, keys, []) for n, keys in listed.items()}}
    return written | {"default_settings": _over(tuned, defaults or {}, [*listed.values()])}


def _over(tuned: dict[str, Any], keys: dict[str, Any], heirs: list[dict[str, Any]]) -> Any:
    """PPO's tuning must reach no other trainer, not even through default_settings."""
    trainer = trainer_of(keys)
    trainers = [trainer, *(trainer_of(heir, trainer) for heir in heirs)]
    if other := next((name for name in trainers if name != trainer_of(tuned)), None):
        tuned = for_trainer(tuned, {}, other) | {"trainer_type": trainer}
    return merge(tuned, keys)


def _for_any_game() -> Any:
    text = Path(__file__).with_name("defaults.yaml").read_text(encoding="utf-8")
    return yaml.safe_load(text)["default_settings"]


def _tuned_for(env: EnvSettings) -> tuple[dict[str, Any], int]:
    """A behaviour's keys and the number of copies. This makes one copy, to look at it."""
    with closing(GymPool(env, [0], 0, {})) as pool:
        specs, copies = pool.specs, math.ceil(_AGENTS / pool.agents)
        is_multi_agent = pool.is_multi_agent
    behavior = _for_any_game()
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
    return behavior, copies
