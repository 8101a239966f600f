"""What an algorithm asks of a back end. All arrays are numpy, with vectors already normalised.

N rows lie in S sequences, one after another. Without memory, `lengths` and memories are None.
"""

from typing import NamedTuple, Protocol

from tiltyard.specs import Array


class Sequences(NamedTuple):
    observations: list[Array]  # [N, *shape] for each sensor
    memory: Array | None = None  # [S, M] before each sequence
    lengths: Array | None = None  # [S]


class PPOBatch(NamedTuple):
    sequences: Sequences  # with the actor's memory
    critic_memory: Array | None  # the actor's again, for a shared critic
    allowed: Array  # [N, choices]
    continuous: Array  # [N, A]
    discrete: Array  # [N, branches]
    log_prob: Array  # [N, components] when the action was chosen
    advantage: Array  # [N]
    returns: Array  # [N, signals]


class Groups(NamedTuple):
    """N agents' rows with their K groupmates', for POCA's critic."""

    sequences: Sequences  # its observations have N + K rows
    mate_actions: Array  # [K, A + choices]
    mates: Array  # [N, most mates] among the K, then negative


class SACBatch(NamedTuple):
    sequences: Sequences  # with the actor's memory
    critic_memory: Array | None
    allowed: Array
    continuous: Array
    discrete: Array
    following: Sequences  # holds each row's next observation
    following_rows: Array | None  # [N] where in `following`; None if row for row
    rewards: Array  # [N, signals]
    discounts: Array  # [N, signals] zero after a true ending
    noise: Array  # [N, A] standard normal, for a fresh action


class PPOLosses(NamedTuple):
    policy: float  # the mean of absolute values, as ML-Agents reports it
    value: float


class POCALosses(NamedTuple):
    policy: float
    value: float
    baseline: float


class SACLosses(NamedTuple):
    policy: float
    value: float
    q1: float
    q2: float
    mean_value: float  # of V, over all signals


class Optimizer(Protocol):
    def step(self, learning_rate: float) -> None:
        """Apply the model's gradient, unless it is not finite."""

    def take_skipped(self) -> int:
        """The steps skipped since the last call."""


class Critic(Protocol):
    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        """V [N, signals], and the critic's memory after each sequence."""


class PPOBackend(Critic, Protocol):
    def head(self, sequences: Sequences) -> Array:
        """The actor's output."""

    def gradient(self, batch: PPOBatch, epsilon: float, beta: float) -> None:
        """Write the gradient of this minibatch into the model's flat gradient."""

    def take_losses(self) -> PPOLosses:
        """Sums over the minibatches since the last call."""


class SACBackend(Critic, Protocol):
    def gradient(self, batch: SACBatch) -> None:
        """Write the gradient of all four losses into the model's flat gradient."""

    def follow(self, tau: float) -> None:
        """Move the target network towards V."""

    def take_losses(self) -> SACLosses:
        """Sums over the minibatches since the last call."""
