"""Starting the episodes of the one behaviour that a Gymnasium environment shows."""

from tiltyard.errors import SettingsError
from tiltyard.wrappers.environment import Environment
from tiltyard.wrappers.records import BehaviorStep

_STEPS_BEFORE_DOUBT = 10_000


def first_decisions(
    game: Environment, behavior: str | None, seed: int | None = None
) -> tuple[str, BehaviorStep]:
    """Reset, and idle until the behaviour decides. None stands for the only one."""
    steps = game.reset(seed=seed)
    while behavior is None and not steps:
        steps = game.step({})
    if behavior is None and len(steps) > 1:
        raise SettingsError(
            f"The game has the behaviours {list(steps)}. Choose one with behavior=, and the "
            "others will idle, or use pettingzoo_env for them all."
        )
    name = next(iter(steps)) if behavior is None else behavior.removesuffix("?team=0")
    for _ in range(_STEPS_BEFORE_DOUBT):
        if name in steps and steps[name].decisions:
            return name, steps[name]
        steps = game.step({})
    raise SettingsError(
        f"No agent of the behaviour {name!r} asked for a decision in {_STEPS_BEFORE_DOUBT:,} "
        f"steps. The game has shown {list(game.specs)}."
    )
