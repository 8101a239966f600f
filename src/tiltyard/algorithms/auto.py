"""`trainer_type: auto`: which trainer suits a game, and with which settings."""

import math
from dataclasses import dataclass

from tiltyard.algorithms.registry import TRAINERS
from tiltyard.settings.behavior import BehaviorSettings, RewardSignal

# PPO needs several times the steps, but can take this many more of them in a second.
_FAST_GAME = 20_000  # steps per second
_FEW_STEPS = 100_000  # dsac is through these within a minute, and PPO learns little from them
_UPDATES = 200  # of an on-policy trainer, in a run whose buffer is neither the least nor the most
# Epochs, and the largest lambd: a small buffer cannot average out the noise of long returns.
_SMALL_BUFFERS = {512: (10, 0.75), 1024: (6, 0.95)}


@dataclass(frozen=True)
class GameFacts:
    has_groups: bool = False
    has_images_or_goals: bool = False
    steps_per_second: float = 0  # that the game could play if it never waited; 0 if unknown


def choose(settings: BehaviorSettings, game: GameFacts) -> tuple[str, str]:
    """The trainer, and the reason in words."""
    if game.has_groups:
        return "poca", "its agents play in groups"
    if settings.self_play:
        return "ppo", "it has self_play, where old experience misleads"
    if settings.network_settings.memory:
        return "ppo", "its network has a memory"
    if game.has_images_or_goals:
        return "ppo", "it has images or a goal signal, which PPO learns from sooner"
    if settings.reward_signals.curiosity or settings.reward_signals.rnd:
        return "ppo", "it has curiosity or rnd, with which PPO explores better"
    if game.steps_per_second > _FAST_GAME and settings.max_steps > _FEW_STEPS:
        speed = f"{game.steps_per_second:,.0f}"
        return "ppo", f"the game can play {speed} steps a second, so PPO is done sooner"
    return "dsac", "it needs the fewest steps, and learns while the game plays"


def with_trainer(settings: BehaviorSettings, trainer: str) -> BehaviorSettings:
    model = TRAINERS[trainer].settings
    keys = {} if model.replays else _on_policy_keys(settings)
    return settings.replace(trainer_type=trainer, hyperparameters=model.model_validate(keys))


def resolved(settings: BehaviorSettings, game: GameFacts) -> BehaviorSettings:
    """With the trainer that auto would choose, unless they name one."""
    return with_trainer(settings, choose(settings, game)[0]) if settings.is_auto else settings


def _on_policy_keys(settings: BehaviorSettings) -> dict[str, float]:
    """A short run needs many updates, and a long one gains more from steady ones."""
    wanted = min(max(settings.max_steps / _UPDATES, 512), 16384)
    buffer_size = max(2 ** round(math.log2(wanted)), 8 * settings.sequence_length)
    may_hurry = not settings.network_settings.memory  # a minibatch of few sequences is noisy
    epochs, most_lambd = _SMALL_BUFFERS.get(buffer_size if may_hurry else 0, (3, 0.95))
    gamma = (settings.reward_signals.extrinsic or RewardSignal()).gamma
    return {
        "buffer_size": buffer_size,
        "batch_size": max(buffer_size // 8, 128),
        "learning_rate": 1e-3 if may_hurry and buffer_size <= 4096 else 3e-4,
        "num_epoch": epochs,
        # A near horizon is soon learned.
        "lambd": round(min(max(2 * gamma - 1, 0.8), most_lambd), 2),
        "beta": 0.01,
        "max_grad_norm": 1.0,
    }
