"""What a valid config may ask for that cannot be trained."""

import os
from collections.abc import Iterator, Mapping

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.problems import printable
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path

_ATTENTION_HEADS = 4


def require_supported(settings: RunSettings) -> None:
    """Refuse before a game is started, unless the game may yet show only trainable behaviours."""
    places = settings.behaviors_by_place
    reads_demonstrations = not settings.checkpoint_settings.inference
    if all(any(_refusals(behavior, reads_demonstrations)) for behavior in places.values()):
        require_all_supported(places, reads_demonstrations)


def require_all_supported(
    places: Mapping[str, BehaviorSettings], reads_demonstrations: bool
) -> None:
    refusals = [
        f"{place}: {refusal}"
        for place, behavior in places.items()
        for refusal in _refusals(behavior, reads_demonstrations)
    ]
    if refusals:
        raise SettingsError("\n  ".join(["This config cannot be trained:", *refusals]))


def _refusals(behavior: BehaviorSettings, reads_demonstrations: bool) -> Iterator[str]:
    if not behavior.reward_signals.in_use:
        keys = "{strength: 0}" if behavior.behavioral_cloning else "{}"
        yield f"there is no reward signal to learn from; add `extrinsic: {keys}` to reward_signals"
    width = behavior.network_settings.widths[0]
    if behavior.trainer_type is TrainerType.POCA and width % _ATTENTION_HEADS:
        yield (
            f"poca shares hidden_units ({width}) among {_ATTENTION_HEADS} attention heads; "
            f"use {width + -width % _ATTENTION_HEADS}"
        )
    for path in sorted(behavior.demo_paths) if reads_demonstrations else ():
        if not os.path.exists(local_path(path)):  # noqa: PTH110 (Path raises on a long name)
            yield (
                f"there is no demonstration at {printable(path)}; give demo_path a .demo file or "
                "a folder of them, relative to the folder that you run the command in"
            )
