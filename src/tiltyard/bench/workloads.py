"""What a benchmark changes in a config."""

from collections.abc import Callable
from typing import Any

from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import HYPERPARAMETERS, SACSettings, TrainerType
from tiltyard.settings.run import CheckpointSettings, RunSettings

DEFAULT_STEPS = 20_000

_FEWEST_BUFFERS = 4
_NEVER = 10**15


def for_timing(settings: RunSettings, steps: int | None) -> RunSettings:
    """A fresh run of a fixed length on this machine, which reads and writes no other run."""
    needed = map(_steps_to_settle, settings.behaviors_by_place.values())
    length = steps or max([DEFAULT_STEPS, *needed])
    settings = _with_each_behavior(
        settings,
        lambda behavior: behavior.replace(
            max_steps=length,
            stop_at_reward=None,
            init_path=None,
            even_checkpoints=False,
            checkpoint_interval=_NEVER,
        ),
    )
    return settings.replace(
        checkpoint_settings=CheckpointSettings(),
        env_settings=settings.env_settings.replace(attach=0, listen=None),
        distributed_settings=settings.distributed_settings.replace(ray_address=None),
        stats_writers=(),
    )


def with_trainer(settings: RunSettings, trainer: str) -> RunSettings:
    return _with_each_behavior(settings, lambda each: _retrained(each, TrainerType(trainer)))


def _retrained(behavior: BehaviorSettings, trainer: TrainerType) -> BehaviorSettings:
    """The same network and batch. SAC takes as many gradient steps as PPO would have."""
    if behavior.trainer_type is trainer:
        return behavior
    old, model = behavior.hyperparameters, HYPERPARAMETERS[trainer]
    keys: dict[str, Any] = old.model_dump(include=set(model.model_fields))
    if isinstance(old, SACSettings):
        del keys["buffer_size"]  # a replay buffer's size says nothing about an update's
    elif trainer is TrainerType.SAC:
        del keys["buffer_size"]
        keys["steps_per_update"] = old.batch_size / old.num_epoch
    return behavior.replace(trainer_type=trainer, hyperparameters=model.model_validate(keys))


def _steps_to_settle(behavior: BehaviorSettings) -> int:
    hyper = behavior.hyperparameters
    first_update = hyper.buffer_init_steps if isinstance(hyper, SACSettings) else hyper.buffer_size
    # A little more, or the run would end just before its last update.
    return _FEWEST_BUFFERS * first_update + first_update // 4


def _with_each_behavior(
    settings: RunSettings, change: Callable[[BehaviorSettings], BehaviorSettings]
) -> RunSettings:
    return settings.replace(
        default_settings=settings.default_settings and change(settings.default_settings),
        behaviors={name: change(behavior) for name, behavior in settings.behaviors.items()},
    )
