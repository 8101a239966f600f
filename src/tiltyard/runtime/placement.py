"""Choosing one behaviour's devices. A GPU is slower than the CPU for small networks."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, pairwise
from time import perf_counter

import numpy as np

from tiltyard.backends.compute import Placement
from tiltyard.backends.devices import best_gpu
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.peers import Alone
from tiltyard.backends.policy import Policy, Weights
from tiltyard.errors import SettingsError
from tiltyard.experience.rollout import INTERRUPTED, TRAJECTORY, Rollout
from tiltyard.experience.rows import observations_of, row_type
from tiltyard.metrics.statistics import Statistics
from tiltyard.metrics.timers import Timers
from tiltyard.networks.body import is_dense
from tiltyard.runtime.learner import Blueprint, Learner, Seat
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.computing import Backend, TorchSettings
from tiltyard.settings.hyperparameters import SACSettings
from tiltyard.settings.network import VisualEncoder
from tiltyard.settings.rewards import RewardSignal, RewardSignals
from tiltyard.specs import BehaviorSpec, ObservationKind

_DENSE_WORK_FOR_A_GPU = 10**8  # weights x batch_size: about 10 ms of a CPU core
_ACTING_ROWS = 16
_WARM_UPS, _TRIALS = 2, 3


def choose_placement(
    name: str,
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    torch_settings: TorchSettings,
    lanes: Lanes,
    is_seeded: bool,
    learners: int,
) -> tuple[Placement, str]:
    """Also returns the reason, in words."""
    dense = is_dense(spec.observations, settings.network_settings)
    if torch_settings.backend is Backend.FUSED and not dense:
        raise SettingsError(
            f"The fused back end runs dense networks only, but {name!r} has images, buffer "
            "sensors, goal signals or an encoder of your own. Use --backend auto."
        )
    on_cpu = Placement(is_dense=dense and torch_settings.backend is not Backend.TORCH)
    named = "cpu" if torch_settings.backend is Backend.FUSED else torch_settings.named_device
    if named:
        acting = named if _acts_on_gpu(spec, settings) else "cpu"
        return replace(on_cpu, learning=named, acting=acting), "as asked"
    if learners > 1:
        return on_cpu, "as several learners take GPUs only with --multi-gpu or --torch-device"
    gpu = best_gpu()
    if gpu is None:
        return on_cpu, "as there is no GPU"
    if is_seeded:  # a measurement could choose otherwise next time
        learning = (
            gpu if not dense or _dense_work(spec, settings) > _DENSE_WORK_FOR_A_GPU else "cpu"
        )
        acting = gpu if _acts_on_gpu(spec, settings) else "cpu"
        return replace(on_cpu, learning=learning, acting=acting), "by the rule for its size"

    learning_ms, acting_ms = {}, {}
    for device in ("cpu", gpu):
        placement = replace(on_cpu, learning=device, acting=device)
        blueprint = Blueprint(name, spec, settings, placement, seed=0, first_step=0)
        learning_ms[device], acting_ms[device] = _measure(blueprint, lanes)
    learning, acting = (min(times, key=times.__getitem__) for times in (learning_ms, acting_ms))
    reason = (
        f"as a gradient step took {learning_ms['cpu']:.2f} ms on cpu and {learning_ms[gpu]:.2f} "
        f"on {gpu}, and {_ACTING_ROWS} decisions {acting_ms['cpu']:.2f} and {acting_ms[gpu]:.2f}"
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


def _measure(blueprint: Blueprint, lanes: Lanes) -> tuple[float, float]:
    """Milliseconds for a gradient step and for a round of decisions, on a learner made for it."""
    settings, hyper, step = blueprint.settings, blueprint.settings.hyperparameters, 0
    rounds = _WARM_UPS + _TRIALS
    if isinstance(hyper, SACSettings):
        step = math.ceil(hyper.buffer_init_steps + (rounds + 1) * hyper.steps_per_update)
    else:
        hyper = hyper.replace(num_epoch=rounds)
    hyper = hyper.replace(buffer_size=hyper.batch_size)
    settings = settings.replace(  # the made-up learner has no demonstrations
        hyperparameters=hyper,
        behavioral_cloning=None,
        reward_signals=RewardSignals(extrinsic=RewardSignal()),
    )
    blueprint = replace(blueprint, settings=settings)
    learner = Learner(blueprint, Seat(Alone(), lanes), Statistics(), Timers())
    algorithm, setup = learner.algorithm, learner.setup
    rollout = _made_up_rollout(blueprint, max(hyper.batch_size, _ACTING_ROWS))
    algorithm.absorb(rollout)
    gradient_steps = islice(algorithm.update(step), 1, None)

    def learn() -> None:
        next(gradient_steps)
        algorithm.optimizer.take_skipped()  # waits for the device

    policy = Policy(setup.compute.policy_plan(algorithm.model), setup.own_random)
    policy.load(Weights(0, algorithm.model.actor_weights(), setup.normalizer.state()))
    rows = rollout.rows[:_ACTING_ROWS]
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


def _made_up_rollout(blueprint: Blueprint, steps: int) -> Rollout:
    rows = np.zeros(steps + 1, row_type(blueprint.spec, blueprint.settings.network_settings))
    rows["allowed"] = True
    for sensor, column in zip(blueprint.spec.observations, observations_of(rows), strict=True):
        if not sensor.is_goal:  # a real game has few distinct goals
            column[:] = np.random.default_rng(0).integers(2, size=column.shape, dtype=np.uint8)
    trajectories = np.zeros(1, TRAJECTORY)
    trajectories["steps"], trajectories["ending"] = steps, INTERRUPTED
    return Rollout(rows, trajectories)
