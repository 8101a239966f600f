"""One learner on scripted experience, with no game and no files."""

from tests.support.experience import SPEC
from tiltyard.algorithms.algorithm import Alone
from tiltyard.kernels.threads import ThreadPool
from tiltyard.metrics.statistics import Statistics
from tiltyard.metrics.timers import Timers
from tiltyard.runtime.learner import Learner, LearnerPlan, Placement, RankContext
from tiltyard.settings.behavior import BehaviorSettings


def build(
    trainer, hyper, first_step=0, memory=None, expert=None, spec=SPEC, peers=None, cores=1, **keys
):
    """`expert` is the rollout that the demo_path "expert" stands for."""
    settings = BehaviorSettings(
        trainer_type=trainer,
        hyperparameters=hyper,
        **{"network_settings": {"hidden_units": 16, "memory": memory}} | keys,
    )
    is_dense = all(len(sensor.shape) == 1 for sensor in spec.observations)
    placement = Placement(is_dense, is_dense)
    plan = LearnerPlan("B", spec, settings, placement, 0, first_step, {"expert": expert})
    learner = Learner(
        plan, RankContext(peers or Alone(), ThreadPool(cores)), Statistics(), Timers()
    )
    return learner.algorithm, learner.setup


def fused(settings, spec, seed, thread_pool):
    """The reference's methods work on it too, since it is a subclass."""
    plan = LearnerPlan("B", spec, settings, Placement(True, True), seed, 0)
    return Learner(plan, RankContext(Alone(), thread_pool), Statistics(), Timers()).algorithm


def give(algorithm, rollout):
    algorithm.count(rollout)
    algorithm.absorb(rollout)


def gradient_steps(algorithm, step):
    return len(list(algorithm.update(step))) - 1


def reported(setup):
    return {tag: tally.mean for tag, tally in setup.statistics.drain().items()}
