"""Choosing a behaviour's devices by timing them, and getting the kernels ready the same way."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import count, pairwise
from time import perf_counter

import numpy as np
from numba.core import event

from tiltyard.algorithms.algorithm import Alone
from tiltyard.algorithms.auto import GameFacts, resolved
from tiltyard.errors import SettingsError
from tiltyard.experience.recorder import Recorder
from tiltyard.experience.rollout import INTERRUPTED, TRAJECTORY, Rollout, observations_of, row_type
from tiltyard.fused.conv_net import suits_conv_net
from tiltyard.kernels.threads import ThreadPool
from tiltyard.metrics.statistics import Statistics
from tiltyard.metrics.timers import Timers
from tiltyard.networks.body import is_dense
from tiltyard.networks.devices import best_gpu, brief
from tiltyard.runtime.learner import Learner, LearnerPlan, Placement, RankContext
from tiltyard.runtime.policy import ActingPolicy, Weights
from tiltyard.settings.behavior import BehaviorSettings, RewardSignal, RewardSignals
from tiltyard.settings.network import NetworkSettings, VisualEncoder
from tiltyard.settings.run import Backend, RunSettings, TorchSettings
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationKind, ObservationSpec

logger = logging.getLogger(__name__)

_DENSE_WORK_FOR_A_GPU = 10**8  # weights x batch_size: about 10 ms of a CPU core
ACTING_ROWS = 16
_WARM_UPS, _TRIALS = 2, 3
_SMALL_SPEC = BehaviorSpec((ObservationSpec("", (1,)),), ActionSpec(1, (2,)))


def choose_placement(
    name: str,
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    torch_settings: TorchSettings,
    thread_pool: ThreadPool,
    is_seeded: bool,
    learners: int,
) -> tuple[Placement, str]:
    """Also returns the reason, in words."""
    dense = is_dense(spec.observations, settings.network_settings)
    trainer, has_critic = settings.trainer, settings.hyperparameters.critics > 0
    fuses_actor = dense or suits_conv_net(spec.observations, settings.network_settings)
    fused = trainer.fused_for(settings.network_settings.memory is not None)
    fuses_update = bool(fused) if dense else trainer.fuses_images and has_critic
    on_cpu = Placement(fuses_actor, fuses_actor and fuses_update)
    if torch_settings.backend is Backend.FUSED and not on_cpu.learns_fused:
        raise SettingsError(
            "The fused back end trains dense networks, with memory too unless the trainer is POCA, "
            f"and plain ones with images or goals with PPO, but {name!r} needs more. "
            "Use --backend auto."
        )
    if torch_settings.backend is Backend.TORCH:
        on_cpu = Placement(False, False)
    named = "cpu" if torch_settings.backend is Backend.FUSED else torch_settings.named_device
    if named:
        acting = named if _acts_on_gpu(spec, settings) else "cpu"
        return replace(on_cpu, learning=named, acting=acting), "as asked"
    if learners > 1:
        return on_cpu, "as several learners take GPUs only with --multi-gpu or --torch-device"
    gpu = best_gpu()
    if gpu is None:
        return on_cpu, "as there is no GPU"
    is_heavy = not dense or _dense_work(spec, settings) > _DENSE_WORK_FOR_A_GPU
    if is_seeded and not is_heavy:
        return on_cpu, "by the rule for its size"

    def measured(device: str) -> tuple[float, float]:
        placement = replace(on_cpu, learning=device, acting=device)
        return measure(
            LearnerPlan(name, spec, settings, placement, seed=0, first_step=0), thread_pool
        )

    learning_ms, acting_ms = {}, {}
    try:
        learning_ms[gpu], acting_ms[gpu] = measured(gpu)
    except Exception as error:  # no kernels for the card, no memory, or an operation that it lacks
        return on_cpu, f"as a trial on {gpu} failed: {brief(error)}"
    if is_seeded:  # the times could choose otherwise next time
        acting = gpu if _acts_on_gpu(spec, settings) else "cpu"
        return replace(on_cpu, learning=gpu, acting=acting), "by the rule for its size"
    learning_ms["cpu"], acting_ms["cpu"] = measured("cpu")
    learning, acting = (min(times, key=times.__getitem__) for times in (learning_ms, acting_ms))
    reason = (
        f"as a gradient step took {learning_ms['cpu']:.2f} ms on cpu and {learning_ms[gpu]:.2f} "
        f"on {gpu}, and {ACTING_ROWS} decisions {acting_ms['cpu']:.2f} and {acting_ms[gpu]:.2f}"
    )
    return replace(on_cpu, learning=learning, acting=acting), reason


def _dense_work(spec: BehaviorSpec, settings: BehaviorSettings) -> int:
    inputs = sum(sensor.shape[0] for sensor in spec.observations)
    weights = sum(a * b for a, b in pairwise((inputs, *settings.network_settings.widths)))
    return weights * settings.hyperparameters.batch_size


def _acts_on_gpu(spec: BehaviorSpec, settings: BehaviorSettings) -> bool:
    """Only a heavy encoder is worth two transfers for each message."""
    heavy = (VisualEncoder.RESNET, VisualEncoder.NATURE_CNN)
    has_images = any(sensor.kind is ObservationKind.IMAGE for sensor in spec.observations)
    return has_images and settings.network_settings.vis_encode_type in heavy


def warm_up(settings: RunSettings, thread_pool: ThreadPool) -> None:
    """Load or compile the kernels while the game starts, instead of while it waits."""
    if settings.torch_settings.backend is Backend.TORCH or settings.checkpoint_settings.inference:
        return
    with event.install_listener("numba:compile", _CompileNotice()):
        for behavior in set(map(_shrunk, settings.behaviors_by_place.values())):
            measure(
                LearnerPlan("", _SMALL_SPEC, behavior, Placement(True, True), 0, 0), thread_pool
            )
        _record_an_episode()


class _CompileNotice(event.Listener):  # type: ignore[misc]
    _is_given = False

    def on_start(self, _: object) -> None:
        if not self._is_given:
            self._is_given = True
            logger.info("Compiling kernels, as the first run must.")

    def on_end(self, _: object) -> None:
        """numba requires both."""


def _shrunk(behavior: BehaviorSettings) -> BehaviorSettings:
    """A tiny behaviour that calls the same kernels."""
    behavior = resolved(behavior, GameFacts())
    memory = behavior.network_settings.memory and {"sequence_length": 2, "memory_size": 2}
    ties = behavior.hyperparameters.model_dump(include={"shared_critic", "max_grad_norm"})
    return BehaviorSettings.model_validate(
        {
            "trainer_type": behavior.trainer_type,
            "hyperparameters": {"batch_size": ACTING_ROWS, **ties},
            "network_settings": {
                "hidden_units": 4,
                "normalize": True,
                "memory": memory,
                "layer_norm": behavior.network_settings.layer_norm,
            },
        }
    )


def _record_an_episode() -> None:
    rows = np.zeros(1, row_type(_SMALL_SPEC, NetworkSettings()))
    recorder = Recorder(rows.dtype, horizon=9, open_limit=1, collector=0)
    for endings in (0, 0, 0, 1):
        slots = recorder.slots_of(0, 0, np.zeros(1, np.int32), endings)
        recorder.record(slots, rows, np.zeros((1, 2), np.float32), np.zeros(endings, np.bool_))


def measure(plan: LearnerPlan, thread_pool: ThreadPool) -> tuple[float, float]:
    """Milliseconds for a gradient step and for a round of decisions, on a learner made for it."""
    settings, hyper = plan.settings, plan.settings.hyperparameters
    length = max(hyper.batch_size + 1, ACTING_ROWS)
    # So that each update is one gradient step.
    keys = (
        {"buffer_init_steps": 0, "steps_per_update": length} if hyper.replays else {"num_epoch": 1}
    )
    hyper = hyper.replace(buffer_size=hyper.batch_size, **keys)
    settings = settings.replace(  # the made-up learner has no demonstrations
        hyperparameters=hyper,
        behavioral_cloning=None,
        reward_signals=RewardSignals(extrinsic=RewardSignal()),
    )
    plan = replace(plan, settings=settings)
    learner = Learner(plan, RankContext(Alone(), thread_pool), Statistics(), Timers())
    algorithm, setup = learner.algorithm, learner.setup
    rollout = _made_up_rollout(plan, length)

    steps = count(rollout.steps, rollout.steps)

    def learn() -> None:
        algorithm.count(rollout)
        algorithm.absorb(rollout)
        deque(algorithm.update(next(steps)), maxlen=0)
        setup.statistics.drain()  # waits for the device, and for other threads

    policy = ActingPolicy(plan.placement.policy_plan(algorithm.model), setup.own_random)
    policy.load(Weights(0, algorithm.model.actor_weights(), setup.normalizer.state()))
    rows = rollout.rows[:ACTING_ROWS]
    observations = [column.copy() for column in observations_of(rows)]
    allowed = rows["allowed"].copy()
    return _best_time(learn), _best_time(lambda: policy.act(observations, allowed, None))


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_WARM_UPS + _TRIALS):
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return 1000 * min(times[_WARM_UPS:])


def _made_up_rollout(plan: LearnerPlan, steps: int) -> Rollout:
    rows = np.zeros(steps + 1, row_type(plan.spec, plan.settings.network_settings))
    rows["allowed"] = True
    for sensor, column in zip(plan.spec.observations, observations_of(rows), strict=True):
        if not sensor.is_goal:  # a real game has few distinct goals
            column[:] = np.random.default_rng(0).integers(2, size=column.shape, dtype=np.uint8)
    trajectories = np.zeros(1, TRAJECTORY)
    trajectories["steps"], trajectories["ending"] = steps, INTERRUPTED
    return Rollout(rows, trajectories)
