"""Putting a run together."""

import importlib.util
import logging
import os
import secrets
from contextlib import closing
from pathlib import Path

from tiltyard.checkpoints.folder import RunFolder
from tiltyard.checkpoints.initial import check_initial_sources
from tiltyard.curriculum.league import League
from tiltyard.curriculum.lessons import Curriculum
from tiltyard.errors import LearnerLostError, SettingsError
from tiltyard.launch.pools import PoolPlan
from tiltyard.launch.sites.local import LocalSite
from tiltyard.launch.sites.ranks import launched_rank
from tiltyard.launch.sites.site import Site
from tiltyard.launch.stopping import StopRequest
from tiltyard.metrics.timers import Timers
from tiltyard.settings.run import RunSettings

logger = logging.getLogger(__name__)


def run_training(settings: RunSettings) -> None:
    restarts, limit = 0, settings.env_settings.max_lifetime_restarts
    while site := _open_site(settings, is_restart=restarts > 0):
        with closing(site), StopRequest() as should_stop:
            try:
                _train(settings, site, should_stop)
                return
            except LearnerLostError:
                if should_stop() or not site.restarts_learners or restarts == limit:
                    raise
        restarts += 1
        logger.warning("A learner was lost. Starting them all again from the last checkpoint.")
        resuming = settings.checkpoint_settings.replace(resume=True, force=False)
        settings = settings.replace(checkpoint_settings=resuming)


def _open_site(settings: RunSettings, is_restart: bool) -> Site | None:
    """For any rank of a launcher but the first, this is the whole run, and returns None."""
    if rank := launched_rank(os.environ):
        from tiltyard.launch.sites.launched import LaunchedSite

        site = LaunchedSite(settings, rank)
        if rank.rank == 0:
            return site
        with StopRequest() as should_stop:
            site.follow(should_stop)
        return None
    if address := settings.distributed_settings.ray_address:
        if importlib.util.find_spec("ray") is None:
            raise SettingsError('--ray-address needs Ray. Install it: pip install "tiltyard[ray]"')
        from tiltyard.launch.sites.ray_site import RaySite

        return RaySite(settings, address, is_restart)
    return LocalSite(settings)


def _train(settings: RunSettings, site: Site, should_stop: StopRequest) -> None:
    timers, seed = Timers(), settings.env_settings.seed
    seed = secrets.randbelow(10000) if seed == -1 else seed
    check_initial_sources(settings)
    with RunFolder(settings.checkpoint_settings) as folder:
        folder.write_configuration(settings)
        parameters = settings.with_sampler_seeds(seed).environment_parameters or {}
        curriculum = Curriculum(parameters, folder.saved_lessons())
        logger.info("The run's seed is %d.", seed)
        curriculum.announce()
        plans = _pool_plans(settings, site.collectors, seed, folder.log_dir, curriculum)
        with (
            closing(site.start_crew(plans, should_stop)) as crew,
            site.start_learners(should_stop) as group,
        ):
            # These take seconds to import, which the players need as well to start.
            from tiltyard.backends.devices import require_device
            from tiltyard.launch.learners import leading
            from tiltyard.metrics.reporter import Reporter
            from tiltyard.runtime.coordinator import Coordinator
            from tiltyard.runtime.course import Run
            from tiltyard.runtime.loop import train

            with (
                leading(group, site.threads, site.local_rank) as (seat, followers),
                Reporter(timers, settings.checkpoint_settings.resume) as reporter,
            ):
                require_device(settings.torch_settings)
                run = Run(
                    settings,
                    seed,
                    folder,
                    curriculum,
                    League(seed),
                    reporter,
                    timers,
                    seat,
                    followers,
                )
                train(Coordinator(run, site.collectors, site.node, should_stop), crew)
            if should_stop():
                logger.info("Stopped on request. Add --resume to continue.")


def _pool_plans(
    settings: RunSettings, collectors: int, seed: int, log_dir: Path, curriculum: Curriculum
) -> list[PoolPlan]:
    env, engine = settings.env_settings, settings.engine_settings
    level = logging.getLogger("tiltyard").getEffectiveLevel()
    shares = [range(index, env.environments, collectors) for index in range(collectors)]
    return [
        PoolPlan(env, engine, ids, seed, log_dir, curriculum.samplers(), level) for ids in shares
    ]
