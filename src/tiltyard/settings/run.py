"""The settings of a whole run."""

import itertools
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, TypeAdapter, field_validator, model_validator

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.computing import DistributedSettings, TorchSettings
from tiltyard.settings.parameters import ParameterSettings
from tiltyard.settings.problems import dotted
from tiltyard.settings.section import Choice, Float, Int, Section, Text, composed, local_path

SCENE_PREFIX = "scene:"
_INT32 = 2**31


class ImageOrder(Choice):
    """How the floats of an uncompressed image are laid out."""

    AUTO = "auto"
    CHW = "chw"
    HWC = "hwc"


class EnvSettings(Section):
    env_path: Text | None = Field(
        default=None, description="A player build, or scene:NAME. Without it, wait for the Editor."
    )
    env_args: tuple[Text, ...] | None = Field(default=None, description="Arguments for the player.")
    base_port: Int = Field(
        default=5005,
        gt=0,
        lt=65536,
        description="The first port for players. Without it, free ports.",
    )
    editor_port: Int = Field(
        default=5004, gt=0, lt=65536, description="The port that the Editor calls."
    )
    num_envs: Int = Field(default=1, gt=0, description="Players to start.")
    num_areas: Int = Field(default=1, gt=0, lt=_INT32, description="Training areas in each player.")
    num_collectors: PositiveInt | Literal["auto"] = Field(
        default="auto", description="Processes that share the players among them, or auto."
    )
    timeout_wait: Int = Field(default=60, gt=0, description="Seconds to wait for a player.")
    seed: Int = Field(default=-1, ge=-1, lt=_INT32, description="The run's seed; -1 draws one.")
    max_lifetime_restarts: Int = Field(
        default=10, ge=-1, description="Restarts before a player is retired; -1 is no limit."
    )
    restarts_rate_limit_n: Int = Field(
        default=1,
        ge=-1,
        description="Restarts of a player in one period before a pause; -1 is no limit.",
    )
    restarts_rate_limit_period_s: Int = Field(
        default=60, ge=0, description="That period, in seconds."
    )
    listen: Text | None = Field(
        default=None, description="The address to accept players on. Without it, this machine only."
    )
    attach: Int = Field(
        default=0, ge=0, description="Players that you start yourself, to wait for."
    )
    xvfb: bool = Field(default=False, description="Give the players a virtual display (Linux).")
    image_order: ImageOrder = Field(
        default=ImageOrder.AUTO, description="The layout of uncompressed images: auto, chw or hwc."
    )

    @field_validator("num_collectors", mode="before")
    @classmethod
    def _count_or_auto(cls, value: Any) -> int | str:
        if str(value).strip().lower() == "auto":
            return "auto"
        count: int = TypeAdapter(Int).validate_python(value)
        if count < 1:
            raise ValueError("give a number above 0, or auto")
        return count

    @model_validator(mode="after")
    def _players_need_a_build(self) -> Self:
        if self.num_envs > 1 and self.env_path is None:
            raise ValueError(
                "num_envs is above 1, but there is only one Editor; name a build with --env, "
                "or use --attach for players that you start yourself"
            )
        if self.attach and self.scene:
            raise ValueError("attach is for Unity players; leave it out with a built-in scene")
        return self

    @property
    def fixed_ports(self) -> bool:
        return "base_port" in self.model_fields_set

    @property
    def scene(self) -> str | None:
        """The name of the built-in scene, if that is the game."""
        path = self.env_path or ""
        return path.removeprefix(SCENE_PREFIX) if path.startswith(SCENE_PREFIX) else None

    @property
    def uses_editor(self) -> bool:
        return self.env_path is None and not self.attach

    @property
    def environments(self) -> int:
        """Ids below num_envs are started by us, if there is a build. The rest are attached."""
        return max((self.num_envs if self.env_path else 0) + self.attach, 1)


class EngineSettings(Section):
    width: Int = Field(default=84, ge=-1, lt=_INT32, description="The player's window width.")
    height: Int = Field(default=84, ge=-1, lt=_INT32, description="The player's window height.")
    quality_level: Int = Field(default=5, ge=-1, lt=_INT32, description="Unity's quality level.")
    time_scale: Float = Field(
        default=20.0, ge=0, lt=_INT32, description="The speed of the simulation."
    )
    target_frame_rate: Int = Field(default=-1, ge=-1, lt=_INT32, description="A cap; -1 is none.")
    capture_frame_rate: Int = Field(
        default=60, ge=-1, lt=_INT32, description="The fixed frame time, as a rate."
    )
    no_graphics: bool = Field(default=False, description="Run the players without rendering.")
    no_graphics_monitor: bool = Field(default=False, description="The same, for all but the first.")


class CheckpointSettings(Section):
    run_id: Text = Field(default="ppo", min_length=1, description="The name of the run's folder.")
    results_dir: Text = Field(default="results", description="The folder that holds the runs.")
    resume: bool = Field(default=False, description="Continue the run.")
    force: bool = Field(default=False, description="Start afresh in a run folder that exists.")
    initialize_from: Text | None = Field(default=None, description="A run id to take weights from.")
    inference: bool = Field(default=False, description="Act without learning or saving.")
    load_model: bool = Field(default=False, description="An old name of resume.")
    train_model: bool = Field(default=False, description="Obsolete: training is the default.")

    @property
    def run_folder(self) -> Path:
        return local_path(self.results_dir) / local_path(self.run_id)


class RunSettings(Section):
    default_settings: BehaviorSettings | None = None
    behaviors: dict[str, BehaviorSettings] = Field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: dict[str, ParameterSettings] | None = None
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    distributed_settings: DistributedSettings = DistributedSettings()
    debug: bool = Field(default=False, description="Log more, and show tracebacks.")

    @property
    def behaviors_by_place(self) -> dict[str, BehaviorSettings]:
        """All the settings that a behaviour could get, by their place in the config."""
        defaults = {"default_settings": self.default_settings} if self.default_settings else {}
        return defaults | {dotted(("behaviors", n)): each for n, each in self.behaviors.items()}

    def for_behavior(self, name: str) -> BehaviorSettings:
        settings = self.behaviors.get(composed(name), self.default_settings)
        if settings is None:
            listed = ", ".join(map(repr, self.behaviors)) or "none"
            raise SettingsError(
                f"The game has a behaviour named {name!r}, but the config lists {listed}. "
                "Make the name under `behaviors` equal to the agent's Behavior Name in Unity "
                "(case matters), or add `default_settings`."
            )
        return settings

    def with_behavior(self, name: str) -> Self:
        """List a behaviour that the game has shown, so that the saved config names it."""
        return self.replace(behaviors={**self.behaviors, name: self.for_behavior(name)})

    def with_sampler_seeds(self, run_seed: int) -> Self:
        """Give each unseeded sampler the next seed from `run_seed`, in file order."""
        if not self.environment_parameters:
            return self
        seeds = (seed % _INT32 for seed in itertools.count(run_seed))
        seeded = {}
        for name, parameter in self.environment_parameters.items():
            lessons = tuple(
                lesson.replace(value=lesson.value.replace(seed=next(seeds)))
                if lesson.value.seed == -1
                else lesson
                for lesson in parameter.curriculum
            )
            seeded[name] = parameter.replace(curriculum=lessons)
        return self.replace(environment_parameters=seeded)

    def as_dict(self) -> dict[str, Any]:
        """Plain data that loads back to the same settings."""
        return self.model_dump(mode="json")
