"""Every trainer: its `hyperparameters`, and all that the rest of the program needs to know of it.

Algorithms are named, not imported, so that reading a config never waits for torch.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, TypeAdapter, field_validator, model_validator

from tiltyard.settings.section import Choice, Float, Int, Section, shown

_OPEN_REPLAY_STEPS = 16384  # without memory, the length of trajectories means nothing to a replay
_STREAMED_STEPS_AHEAD = 384
# Agent steps for each gradient step, with `steps_per_update: auto`.
_CEILING, _DENSE_FLOOR, _OTHER_FLOOR = 1.0, 8.0, 32.0
_FEWEST_UPDATES = 3000
_UPDATES_PER_REWARD_STEP = 8
_UPDATES_OWED = 128  # gradient steps by which a threaded run's players may get ahead


class Schedule(Choice):
    LINEAR = "linear"
    CONSTANT = "constant"


class Hyperparameters(Section):
    if TYPE_CHECKING:  # each trainer declares them with its own defaults
        batch_size: int
        buffer_size: int
        learning_rate: float
    replays: ClassVar[bool]  # whether experience outlasts an update
    wait_key: ClassVar[str]  # the key with the steps that come before the first update

    @property
    def first_wait(self) -> int:
        return int(getattr(self, self.wait_key))

    @property
    def critics(self) -> int:
        """How many networks of the actor's size are trained beside it."""
        return 1

    @property
    def open_steps(self) -> int:
        """The steps that open trajectories may hold, over all collectors."""
        return self.buffer_size

    @property
    def has_fixed_ratio(self) -> bool:
        """Whether the number of gradient steps follows from the steps of the game alone."""
        return True

    def buffer_rows(self, max_steps: int) -> int:
        raise NotImplementedError

    def steps_ahead(self, backlog: int) -> int:
        """How far players may get ahead of a learner that has `backlog` steps yet to take in."""
        raise NotImplementedError


class OnPolicySettings(Hyperparameters):
    batch_size: Int = Field(default=1024, gt=0, description="Steps per gradient step.")
    buffer_size: Int = Field(default=10240, gt=0, description="Steps collected before each update.")
    learning_rate: Float = Field(default=3e-4, ge=0, description="Adam's starting rate.")
    beta: Float = Field(default=0.005, description="The weight of the entropy bonus.")
    epsilon: Float = Field(
        default=0.2, ge=0, description="How far a probability ratio may move from 1."
    )
    lambd: Float = Field(
        default=0.95, ge=0, le=1, description="The lambda of the advantage estimate."
    )
    num_epoch: Int = Field(default=3, gt=0, description="Passes over the buffer in each update.")
    learning_rate_schedule: Schedule = Field(
        default=Schedule.LINEAR, description="Whether the rate falls towards zero at max_steps."
    )
    beta_schedule: Schedule = Field(
        default=Schedule.LINEAR, description="The same for beta; follows learning_rate_schedule."
    )
    epsilon_schedule: Schedule = Field(
        default=Schedule.LINEAR, description="The same for epsilon; follows learning_rate_schedule."
    )
    max_grad_norm: Float | None = Field(
        default=None, gt=0, description="Scale each gradient down to at most this length."
    )
    replays = False
    wait_key = "buffer_size"

    @model_validator(mode="before")
    @classmethod
    def _schedules_follow_the_learning_rate(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and "learning_rate_schedule" in keys:
            leader = keys["learning_rate_schedule"]
            if str(leader).strip().lower() in list(Schedule):
                return {"beta_schedule": leader, "epsilon_schedule": leader, **keys}
        return keys

    def buffer_rows(self, max_steps: int) -> int:
        """With room for the trajectories that pass buffer_size, since growing takes a copy."""
        return min(self.buffer_size, max_steps) * 9 // 8

    def steps_ahead(self, backlog: int) -> int:
        return self.buffer_size - backlog


class PPOSettings(OnPolicySettings):
    shared_critic: bool = Field(
        default=False, description="Put the value heads on the actor's body."
    )

    @property
    def critics(self) -> int:
        return 0 if self.shared_critic else 1


class APPOSettings(PPOSettings):
    max_policy_lag: Int = Field(
        2, gt=0, description="Updates by which the players may get ahead of the learner."
    )

    def steps_ahead(self, backlog: int) -> int:
        return self.max_policy_lag * self.buffer_size - backlog


class OffPolicySettings(Hyperparameters):
    batch_size: Int = Field(default=128, gt=0, description="Steps per gradient step.")
    buffer_size: Int = Field(default=50000, gt=0, description="Steps that the replay buffer holds.")
    learning_rate: Float = Field(default=3e-4, ge=0, description="Adam's starting rate.")
    learning_rate_schedule: Schedule = Field(
        default=Schedule.CONSTANT, description="Whether the rate falls towards zero at max_steps."
    )
    buffer_init_steps: Int = Field(default=0, ge=0, description="Steps before the first update.")
    tau: Float = Field(
        default=0.005, ge=0, le=1, description="How fast the target network follows."
    )
    save_replay_buffer: bool | None = Field(
        default=None,
        description="Keep the replay buffer for a resume: true at every save, false never. "
        "Without it, when the run stops.",
    )
    replays = True
    wait_key = "buffer_init_steps"

    @property
    def open_steps(self) -> int:
        return min(self.buffer_size, _OPEN_REPLAY_STEPS)

    def buffer_rows(self, max_steps: int) -> int:
        """A run cannot fill more than a step and a closing row for each of its steps."""
        return max(min(self.buffer_size, 2 * max_steps), 2 * self.batch_size)

    def ratios(self, max_steps: int, is_dense: bool) -> tuple[float, float]:
        """The fewest and the most agent steps for each gradient step."""
        raise NotImplementedError

    def reward_model_steps(self, steps: int, gradient_steps: int) -> int:
        """How many gradient steps the reward models should have had by now."""
        raise NotImplementedError


class SACSettings(OffPolicySettings):
    steps_per_update: Float = Field(default=1.0, gt=0, description="Agent steps per gradient step.")
    reward_signal_steps_per_update: Float = Field(
        default_factory=lambda keys: keys.get("steps_per_update", 1.0),
        gt=0,
        description="The same for reward models; follows steps_per_update.",
    )
    init_entcoef: Float = Field(default=1.0, gt=0, description="The starting entropy coefficient.")

    @property
    def critics(self) -> int:
        return 3  # two Q networks and V

    def ratios(self, max_steps: int, is_dense: bool) -> tuple[float, float]:
        return self.steps_per_update, self.steps_per_update

    def steps_ahead(self, backlog: int) -> int:
        return int(_UPDATES_OWED * self.steps_per_update)

    def reward_model_steps(self, steps: int, gradient_steps: int) -> int:
        return int(steps / self.reward_signal_steps_per_update)


class DSACSettings(OffPolicySettings):
    buffer_size: Int = Field(
        default=1000000, gt=0, description="The most steps that the replay buffer holds."
    )
    learning_rate: Float = Field(default=2e-3, ge=0, description="Adam's starting rate.")
    learning_rate_schedule: Schedule = Field(
        default=Schedule.LINEAR, description="Whether the rate falls towards zero at max_steps."
    )
    buffer_init_steps: Int = Field(default=500, ge=0, description="Steps before the first update.")
    tau: Float = Field(default=0.03, ge=0, le=1, description="How fast the target network follows.")
    steps_per_update: Literal["auto"] | PositiveFloat = Field(
        default="auto", description="Agent steps per gradient step; auto fills the spare cores."
    )
    buffer_memory_share: Float = Field(
        default=0.25, gt=0, le=1, description="The most of the free memory that the replay takes."
    )
    n_step: Int = Field(default=5, gt=0, le=100, description="Rewards in each target.")
    critic_hidden_units: Int = Field(default=128, gt=0, description="The width of the critics.")
    critic_num_layers: Int = Field(default=3, gt=0, description="Hidden layers of the critics.")

    @field_validator("steps_per_update", mode="before")
    @classmethod
    def _auto_or_a_number(cls, value: Any) -> str | float:
        if str(value).strip().lower() == "auto":
            return "auto"
        with suppress(ValueError):
            if (number := TypeAdapter(Float).validate_python(value)) > 0:
                return float(number)
        raise ValueError(f"give auto or a number above 0, not {shown(value)}")

    @property
    def critics(self) -> int:
        return 0

    @property
    def has_fixed_ratio(self) -> bool:
        return self.steps_per_update != "auto"

    def ratios(self, max_steps: int, is_dense: bool) -> tuple[float, float]:
        if self.steps_per_update != "auto":
            return self.steps_per_update, self.steps_per_update
        # Beyond the floor the game would only fill the replay. A short run must learn all the same.
        floor = min(_DENSE_FLOOR if is_dense else _OTHER_FLOOR, max_steps / _FEWEST_UPDATES)
        return _CEILING, max(floor, 2 * _CEILING)

    def steps_ahead(self, backlog: int) -> int:
        return _STREAMED_STEPS_AHEAD

    def reward_model_steps(self, steps: int, gradient_steps: int) -> int:
        return gradient_steps // _UPDATES_PER_REWARD_STEP


class AutoSettings(Hyperparameters):
    """It has no keys: `auto.choose` replaces it once the game has connected."""

    batch_size: ClassVar[int] = 128  # type: ignore[misc]
    buffer_size: ClassVar[int] = 0  # type: ignore[misc]
    learning_rate: ClassVar[float] = 0  # type: ignore[misc]
    replays = False
    wait_key = "buffer_size"


@dataclass(frozen=True)
class TrainerSpec:
    settings: type[Hyperparameters]
    algorithm: str  # MODULE:CLASS, which is built from a `Setup`
    critic: str  # a critic's weights move only between trainers with the same word here
    fused: str | None = None  # its subclass for the fused back end, which takes dense networks
    fuses_images: bool = False  # that subclass also takes images and goals, given its own critic
    fuses_memory: bool = True  # and an LSTM
    squashed: bool = False  # the actor's head gives a deviation too, and tanh bounds its actions
    groups: bool = False  # its critic attends to an agent's groupmates
    asynchronous: bool = False  # the game always plays on during an update
    in_ml_agents: bool = False  # mlagents-learn has it too
    scales_rewards: bool = False  # so the size of a game's rewards does not matter
    takes_memory: bool = True
    streams: bool = False  # it takes steps as they come, and reads on across a trajectory's cut
    longest_hold: int = 1  # decisions for which an agent in training may keep its noise
    network: Mapping[str, Any] = field(default_factory=dict)  # its own defaults of those settings

    def fused_for(self, has_memory: bool) -> str | None:
        return self.fused if self.fuses_memory or not has_memory else None


AUTO = "auto"
_NORMALIZED = {"normalize": True, "layer_norm": True, "activation": "relu"}
TRAINERS = {
    "ppo": TrainerSpec(
        PPOSettings,
        "tiltyard.algorithms.ppo:PPO",
        critic="value",
        fused="tiltyard.fused.ppo:FusedPPO",
        fuses_images=True,
        in_ml_agents=True,
    ),
    "appo": TrainerSpec(
        APPOSettings,
        "tiltyard.algorithms.ppo:APPO",
        critic="value",
        fused="tiltyard.fused.ppo:FusedAPPO",
        fuses_images=True,
        asynchronous=True,
    ),
    "sac": TrainerSpec(
        SACSettings,
        "tiltyard.algorithms.sac:SAC",
        critic="soft_q",
        fused="tiltyard.fused.sac:FusedSAC",
        squashed=True,
        in_ml_agents=True,
    ),
    "dsac": TrainerSpec(
        DSACSettings,
        "tiltyard.algorithms.dsac:DSAC",
        critic="distributional",
        fused="tiltyard.fused.dsac:FusedDSAC",
        squashed=True,
        asynchronous=True,
        takes_memory=False,
        streams=True,
        scales_rewards=True,
        longest_hold=16,
        network=_NORMALIZED,
    ),
    "poca": TrainerSpec(
        OnPolicySettings,
        "tiltyard.algorithms.poca:POCA",
        critic="group",
        fused="tiltyard.fused.poca:FusedPOCA",
        fuses_memory=False,
        groups=True,
        in_ml_agents=True,
    ),
    AUTO: TrainerSpec(
        AutoSettings,
        algorithm="",
        critic="",
        asynchronous=True,  # it may turn out to be
        network=_NORMALIZED,
    ),
}
