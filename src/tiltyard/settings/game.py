"""`env_settings` and `engine_settings`: which game is played, and how it is run."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, TypeAdapter, field_validator, model_validator

from tiltyard.settings.section import Choice, Float, Int, Section, Text

SCENE_PREFIX = "scene:"
OBJECT_PREFIX = "object:"  # how a run's config names an environment that was given from Python
GYM_PREFIXES = ("gym:", "pettingzoo:", "python:", OBJECT_PREFIX)
FOR_WATCHING = {
    "width": 1280,
    "height": 720,
    "time_scale": 1.0,
    "target_frame_rate": 60,
    "capture_frame_rate": 60,
    "no_graphics": False,
}
_INT32 = 2**31


EnvArgs = Sequence[object] | Mapping[str, object]


def as_words(env_args: Any) -> Any:
    """In Python, a mapping stands for key=value words."""
    if isinstance(env_args, Mapping):
        return [f"{key}={value}" for key, value in env_args.items()]
    return env_args


class ImageOrder(Choice):
    """How the floats of an uncompressed image are laid out."""

    AUTO = "auto"
    CHW = "chw"
    HWC = "hwc"


class EnvSettings(Section):
    env_path: Text | None = Field(
        default=None,
        description="A player build, scene:NAME, gym:ID, pettingzoo:MODULE or "
        "python:MODULE:FACTORY. Without it, wait for the Editor.",
    )
    env_args: tuple[Text, ...] | None = Field(
        default=None, description="Arguments for the player; key=value for other environments."
    )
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

    @field_validator("env_path", mode="wrap")
    @classmethod
    def _keeps_an_object(cls, path: Any, as_plain_text: Callable[[Any], Any]) -> Any:
        is_object = isinstance(path, str) and path.startswith(OBJECT_PREFIX)
        return path if is_object else as_plain_text(path)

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
        if self.attach and not self.is_unity:
            raise ValueError(f"attach is for Unity players; leave it out with {self.env_path}")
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
    def is_gym(self) -> bool:
        """Whether the game is a Gymnasium or PettingZoo environment."""
        return (self.env_path or "").startswith(GYM_PREFIXES)

    @property
    def is_unity(self) -> bool:
        return self.scene is None and not self.is_gym

    @property
    def uses_editor(self) -> bool:
        return self.env_path is None and not self.attach

    @property
    def environments(self) -> int:
        """Ids below num_envs are started by us, if there is a build. The rest are attached."""
        return max((self.num_envs if self.env_path else 0) + self.attach, 1)


def seed_of(env: EnvSettings) -> int:
    return secrets.randbelow(10000) if env.seed == -1 else env.seed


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
    play: bool = Field(
        default=False, description="For watching: 1280x720, time scale 1, 60 frames per second."
    )

    @model_validator(mode="before")
    @classmethod
    def _play_changes_the_defaults(cls, written: Any) -> Any:
        plays = isinstance(written, dict) and written.get("play")
        return FOR_WATCHING | written if plays else written
