"""Putting a run together on one machine."""

import logging
import secrets
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tiltyard.checkpoints.folder import RunFolder
from tiltyard.checkpoints.initial import check_initial_sources
from tiltyard.curriculum.lessons import Curriculum
from tiltyard.launch.inline import InlineCrew
from tiltyard.launch.pools import PoolPlan, collector_count
from tiltyard.launch.processes import ProcessCrew
from tiltyard.launch.stopping import StopRequest
from tiltyard.metrics.timers import Timers
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.run import RunSettings

if TYPE_CHECKING:
    from tiltyard.runtime.loop import Crew

logger = logging.getLogger(__name__)


def run_training(settings: RunSettings) -> None:
    timers, cores = Timers(), usable_cores()
    seed = settings.env_settings.seed
    seed = secrets.randbelow(10000) if seed == -1 else seed
    collectors = collector_count(settings.env_settings, cores)
    check_initial_sources(settings)
    with StopRequest() as should_stop, RunFolder(settings.checkpoint_settings) as folder:
        folder.write_configuration(settings)
        parameters = settings.with_sampler_seeds(seed).environment_parameters or {}
        curriculum = Curriculum(parameters, folder.saved_lessons())
        logger.info("The run's seed is %d.", seed)
        curriculum.announce()
        plans = _pool_plans(settings, collectors, seed, folder.log_dir, curriculum)
        with closing(_start_crew(settings, plans, should_stop)) as crew:
            # These take seconds to import, which the players need as well to start.
            from tiltyard.backends.compute import checked_device
            from tiltyard.backends.lanes import Lanes, one_blas_thread
            from tiltyard.metrics.reporter import Reporter
            from tiltyard.runtime.coordinator import Coordinator
            from tiltyard.runtime.course import Run
            from tiltyard.runtime.loop import train

            checked_device(settings.torch_settings)
            with (
                one_blas_thread(),
                closing(Lanes(cores)) as lanes,
                Reporter(timers, settings.checkpoint_settings.resume) as reporter,
            ):
                run = Run(settings, seed, folder, curriculum, reporter, timers, lanes)
                train(Coordinator(run, collectors, should_stop), crew)
            if should_stop():
                logger.info("Stopped on request. Add --resume to continue.")


def _pool_plans(
    settings: RunSettings, collectors: int, seed: int, log_dir: Path, curriculum: Curriculum
) -> list[PoolPlan]:
    env, engine = settings.env_settings, settings.engine_settings
    shares = [range(index, env.environments, collectors) for index in range(collectors)]
    return [PoolPlan(env, engine, ids, seed, log_dir, curriculum.samplers()) for ids in shares]


def _start_crew(settings: RunSettings, plans: list[PoolPlan], should_stop: StopRequest) -> "Crew":
    behaviors = [*settings.behaviors.values(), settings.default_settings]
    threaded = any(behavior and behavior.threaded for behavior in behaviors)
    if len(plans) == 1 and not threaded:
        return InlineCrew(plans[0])
    return ProcessCrew(plans, should_stop)
