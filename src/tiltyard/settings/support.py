"""What a valid config may ask for that cannot be trained."""

from collections.abc import Iterator

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.run import RunSettings


def require_supported(settings: RunSettings) -> None:
    """Refuse by name, since training without a feature would only look like success."""
    refusals = [
        f"{place}: {refusal}"
        for place, behavior in settings.behaviors_by_place.items()
        for refusal in _refusals(behavior)
    ]
    if refusals:
        raise SettingsError("\n  ".join(["This config cannot be trained:", *refusals]))


def _refusals(behavior: BehaviorSettings) -> Iterator[str]:
    if behavior.trainer_type is TrainerType.POCA:
        yield "the trainer poca is not supported yet; use ppo or sac"
    if behavior.self_play:
        yield "self_play is not supported yet; remove that section"
    if behavior.behavioral_cloning:
        yield "behavioral_cloning is not supported yet; remove that section"
    for name in behavior.reward_signals.in_use:
        if name != "extrinsic":
            yield f"the reward signal {name} is not supported yet; remove it from reward_signals"
    if not behavior.reward_signals.in_use:
        yield "there is no reward signal to learn from; add `extrinsic: {}` to reward_signals"
