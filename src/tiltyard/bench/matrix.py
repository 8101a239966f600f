"""The cells to measure, and the settings that each stands for."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tiltyard.algorithms.registry import TRAINERS, OnPolicySettings
from tiltyard.envs.configs import settings_for
from tiltyard.envs.scenes import bundled_config, make_scene
from tiltyard.errors import SettingsError
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.game import SCENE_PREFIX
from tiltyard.settings.load import load_settings
from tiltyard.settings.overrides import OVERRIDABLE
from tiltyard.settings.run import CheckpointSettings, RunSettings
from tiltyard.settings.support import require_supported
from tiltyard.unity.player import find_executable

OURS, PEER = "tiltyard", "mlagents-learn"
DIRECT, PROTOCOL = "direct", "protocol"
DEFAULT_SCENES = ("ball", "grid", "push", "crawler", "hallway", "visual-hallway")
DEFAULT_STEPS = 20_000
# The settings that are axes. None of them changes what is learned from a step.
FLAG_KEYS = ("backend", "threads", "device", "num_envs", "num_collectors", "num_learners")

_PEER_KEYS = ("device", "num_envs")
_MOST_ENVS_TRIED = 16
_FEWEST_BUFFERS = 4
_NEVER = 10**15


@dataclass(frozen=True)
class Plan:
    """What the user asked for. An axis that is empty keeps the config's value."""

    config: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # for every cell
    scenes: Sequence[str] = ()
    trainers: Sequence[str] = ()
    links: Sequence[str] = (DIRECT,)
    axes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)  # by FLAG_KEYS
    steps: int | None = None
    step_ms: float = 0.0
    has_peer: bool = False


@dataclass(frozen=True)
class Cell:
    program: str
    game: str
    link: str
    flags: Mapping[str, int | str]  # the axes' values, where they were chosen
    settings: RunSettings  # with those values in them
    is_own: bool  # the user's game, with the trainers of its config

    @property
    def trainer(self) -> str:
        behaviors = self.settings.behaviors_by_place.values()
        return "+".join(sorted({behavior.trainer_type for behavior in behaviors}))

    @property
    def axes(self) -> dict[str, int | str]:
        """Its place in the matrix. What the peer has no setting for is empty."""
        axes: dict[str, int | str] = {
            "program": self.program,
            "game": self.game,
            "trainer": self.trainer,
            "link": self.link,
        }
        for key in FLAG_KEYS:
            value = getattr(getattr(self.settings, _section_of(key)), key)
            if key == "device":
                value = self.settings.torch_settings.named_device
            value = value or (1 if key == "num_learners" else "auto")
            axes[key] = value if self.program == OURS or key in _PEER_KEYS else ""
        return axes

    def with_flags(self, flags: Mapping[str, int | str]) -> "Cell":
        settings = self.settings
        for key, value in flags.items():
            name = _section_of(key)
            section = getattr(settings, name)
            keys = section.model_dump(exclude_unset=True) | {key: value}
            if key == "device":
                keys |= {"cpu": False, "multi_gpu": False}
            if key == "threads" and value == "auto":
                keys[key] = None
            settings = settings.replace(**{name: type(section).model_validate(keys)})
        return replace(self, flags={**self.flags, **flags}, settings=settings)


def cells_of(plan: Plan) -> list[Cell]:
    """All mistakes in the plan are raised here, before anything runs."""
    cells: list[Cell] = []
    for base in _bases(plan):
        axes = dict(plan.axes)
        if base.is_own and not axes:
            axes = {"num_envs": _numbers_of_envs(base.settings.env_settings.num_envs)}
        ours = [
            base.with_flags(dict(zip(axes, values, strict=True)))
            for values in itertools.product(*axes.values())
        ]
        cells += ours
        has_twin = base.link == DIRECT and base.settings.env_settings.scene and len(plan.links) > 1
        if plan.has_peer and not has_twin:
            peers = [replace(cell, program=PEER) for cell in ours]
            cells += {tuple(peer.axes.values()): peer for peer in peers}.values()
    return cells


def _bases(plan: Plan) -> list[Cell]:
    """One for each game, trainer and link."""
    names_a_game = plan.config is not None or "env_path" in plan.overrides
    bases = []
    for scene in plan.scenes or ([""] if names_a_game else DEFAULT_SCENES):
        overrides = (
            {**plan.overrides, "env_path": SCENE_PREFIX + scene} if scene else plan.overrides
        )
        written = settings_for(plan.config, overrides)
        env = written.env_settings
        game = _checked_game(written, plan)
        for trainer in plan.trainers or [""]:
            settings = written
            if trainer == "sac" and plan.config is None and _has_sac_config(env.scene):
                bundled = load_settings(bundled_config(f"{env.scene}-sac"), {})
                settings = written.replace(behaviors=bundled.behaviors)
            elif trainer:
                settings = at_equal_work(written, trainer)
            is_own = not env.scene and settings == written
            settings = for_timing(settings, plan.steps)
            require_supported(settings)
            links = plan.links if env.scene else [PROTOCOL if env.is_unity else DIRECT]
            bases += [Cell(OURS, game, link, {}, settings, is_own) for link in links]
    return bases


def _checked_game(settings: RunSettings, plan: Plan) -> str:
    """Returns its name for the table."""
    env = settings.env_settings
    if env.env_path is None:
        raise SettingsError(
            "bench starts the game anew for each measurement, which it cannot do with the Editor. "
            "Name a build with --env, or built-in scenes with --scene."
        )
    if not settings.behaviors_by_place:
        raise SettingsError("The config lists no behaviour. Add `behaviors` or `default_settings`.")
    if env.scene:
        settings.for_behavior(make_scene(env.scene, 0, env.env_args or ()).key.name)
        return env.scene
    if plan.step_ms:
        raise SettingsError(f"--step-ms is for built-in scenes; leave it out with {env.env_path}.")
    if env.is_unity:
        return find_executable(env.env_path, sys.platform).stem
    return env.env_path


def _has_sac_config(scene: str | None) -> bool:
    return scene is not None and bundled_config(scene).with_stem(f"{scene}-sac").is_file()


def _numbers_of_envs(configured: int) -> list[int]:
    """A player often waits for its trainer, so more of them than cores can pay."""
    most = max(min(2 * usable_cores(), _MOST_ENVS_TRIED), 4)
    return sorted({configured, *(2**power for power in range(most.bit_length()))})


def _section_of(key: str) -> str:
    return OVERRIDABLE[key][0][0]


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


def at_equal_work(settings: RunSettings, trainer: str) -> RunSettings:
    return _with_each_behavior(settings, lambda each: _retrained(each, trainer))


def _retrained(behavior: BehaviorSettings, trainer: str) -> BehaviorSettings:
    """The same network and batch. SAC takes as many gradient steps as PPO would have."""
    if behavior.trainer_type == trainer:
        return behavior
    old, model = behavior.hyperparameters, TRAINERS[trainer].settings
    keys: dict[str, Any] = old.model_dump(include=set(model.model_fields))
    if old.replays != model.replays:
        del keys["buffer_size"]  # a replay buffer's size says nothing about an update's
    if isinstance(old, OnPolicySettings) and model.replays:
        keys["steps_per_update"] = old.batch_size / old.num_epoch
    return behavior.replace(trainer_type=trainer, hyperparameters=model.model_validate(keys))


def _steps_to_settle(behavior: BehaviorSettings) -> int:
    first_update = behavior.hyperparameters.first_wait
    # A little more, or the run would end just before its last update.
    return _FEWEST_BUFFERS * first_update + first_update // 4


def _with_each_behavior(
    settings: RunSettings, change: Callable[[BehaviorSettings], BehaviorSettings]
) -> RunSettings:
    return settings.replace(
        default_settings=settings.default_settings and change(settings.default_settings),
        behaviors={name: change(behavior) for name, behavior in settings.behaviors.items()},
    )
