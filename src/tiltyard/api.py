"""`train`, `Trainer`, which is the same in pieces, and what they take and return."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tiltyard.checkpoints import layout
from tiltyard.envs.configs import is_object, overrides_of, settings_for
from tiltyard.errors import SettingsError
from tiltyard.launch.launcher import launched_rank
from tiltyard.launch.run import Hooks, Training, run_if_worker, with_later_seed
from tiltyard.launch.signals import StopRequest
from tiltyard.metrics.console import Progress
from tiltyard.metrics.progress_line import ProgressLine, is_watched
from tiltyard.metrics.writers import Summary
from tiltyard.settings.arguments import naming_arguments
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.game import OBJECT_PREFIX
from tiltyard.settings.run import RunSettings
from tiltyard.settings.support import require_supported
from tiltyard.specs import Array
from tiltyard.unity.side_channels import ChannelFactory

if TYPE_CHECKING:
    from tiltyard.runtime.coordinator import Coordinator

logger = logging.getLogger(__name__)

Config = str | os.PathLike[str] | Mapping[str, Any] | RunSettings | None

# The others size a buffer or a network, or count as a debt of gradient steps.
_TUNABLE = {"learning_rate", "beta", "epsilon", "lambd", "num_epoch", "tau"}
_TUNABLE |= {"learning_rate_schedule", "beta_schedule", "epsilon_schedule"}
Callback = Callable[[Summary], object]


@dataclass(frozen=True)
class Result:
    """A run's paths and statistics. Each mapping goes by the behaviour's name."""

    run_folder: Path
    models: Mapping[str, Path] = field(default_factory=dict)  # the latest ONNX files
    checkpoints: Mapping[str, Path] = field(default_factory=dict)
    steps: Mapping[str, int] = field(default_factory=dict)
    mean_rewards: Mapping[str, float | None] = field(default_factory=dict)  # last 100 episodes
    summaries: Sequence[Summary] = field(default=(), repr=False)  # since the Trainer was made

    def __fspath__(self) -> str:
        """So that it stands for its run folder, as in `evaluate(result, env)`."""
        return os.fspath(self.run_folder)


@naming_arguments
def load_settings(config: Config = None, **flags: Any) -> RunSettings:
    """Read and check a YAML file or a dict of the same shape, without starting anything.

    `flags` are those of `tiltyard train`, with underscores, and they beat the config.
    `overrides` is the one for --set: a dict of values by dotted key.
    """
    if is_object(config):
        raise SettingsError("The first argument is the config. Give the environment as env=...")
    if isinstance(config, RunSettings):
        if not flags:
            return config
        config = _as_config(config)
    source = os.fspath(config) if isinstance(config, os.PathLike) else config
    return settings_for(source, overrides_of(flags))


def _as_config(settings: RunSettings) -> dict[str, Any]:
    written = settings.as_written()
    written["env_settings"]["env_path"] = settings.env_settings.env_path  # it may be an object
    return written


def retuned(settings: RunSettings, behavior: str | None, changes: Mapping[str, Any]) -> RunSettings:
    """With no `behavior`, each gets the changes that its trainer knows."""
    if fixed := sorted(changes.keys() - _TUNABLE):
        raise SettingsError(
            f"{', '.join(fixed)} cannot change in an open Trainer, where only these can: "
            f"{', '.join(sorted(_TUNABLE))}. For others, start a new Trainer with resume=True."
        )
    unused = set(changes)

    def changed(name: str, old: BehaviorSettings) -> BehaviorSettings:
        keys = old.hyperparameters.model_dump(mode="json")
        known = {key: value for key, value in changes.items() if key in keys}
        unused.difference_update(known)
        entry = {"trainer_type": old.trainer_type, "hyperparameters": keys | known}
        (new,) = settings_for({"behaviors": {name: entry}}, {}).behaviors.values()
        return old.replace(hyperparameters=new.hyperparameters)

    names = settings.behaviors if behavior is None else [behavior]
    behaviors = {name: changed(name, settings.for_behavior(name)) for name in names}
    settings = settings.replace(behaviors=settings.behaviors | behaviors)
    if behavior is None and settings.default_settings:
        settings = settings.replace(default_settings=changed("any", settings.default_settings))
    if unused:
        raise SettingsError(f"This trainer_type has no {', '.join(sorted(unused))}.")
    return settings


@naming_arguments
def train(
    config: Config = None,
    *,
    callbacks: Iterable[Callback] = (),
    side_channels: ChannelFactory | None = None,
    progress: bool | None = None,
    **flags: Any,
) -> Result:
    """Train to the end, as `tiltyard train` does. The arguments are those of `Trainer`."""
    settings = load_settings(config, **flags)
    with StopRequest() as should_stop:
        if run_if_worker(settings, should_stop):
            return Result(settings.checkpoint_settings.run_folder)
    with Trainer(
        settings, callbacks=callbacks, side_channels=side_channels, progress=progress
    ) as trainer:
        return trainer.learn()


class Trainer:
    """A run that you advance yourself. Its game starts at the first use, and waits between uses."""

    @naming_arguments
    def __init__(
        self,
        config: Config = None,
        *,
        callbacks: Iterable[Callback] = (),
        side_channels: ChannelFactory | None = None,
        progress: bool | None = None,
        **flags: Any,
    ) -> None:
        """`flags` are those of `tiltyard train`, with underscores: `env`, `run_id` and so on.

        `env` may also be a Gymnasium or PettingZoo environment, or a function that makes one.
        `progress` shows a line of progress. By default, notebooks and terminals get it.
        Each callback gets every `Summary`, and ends the present `learn` by returning False.
        `side_channels` makes one player's own channels from its number.
        """
        # Set while a new process imports the script, which must not start the run once more.
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise SystemExit(
                "Error: this run needs further processes, and each imports your script. Put the "
                'code that trains under `if __name__ == "__main__":`.'
            )
        settings = load_settings(config, **flags)
        require_supported(settings)
        if settings.checkpoint_settings.num_runs > 1:
            raise SettingsError(
                "num_runs is for the command. In Python, loop over seed and run_id."
            )
        if (rank := launched_rank(os.environ)) and rank.rank:
            raise SettingsError(
                "A Trainer cannot be one of a launcher's ranks. Use tiltyard.train."
            )
        self._callbacks = list(callbacks)
        self._summaries: list[Summary] = []
        self._signal = StopRequest()
        self._is_called_back = self._is_busy = self._is_closed = False
        self._wants_progress = progress
        self._line: ProgressLine | None = None
        self._has_saved_spaces = False
        self._training = Training(settings, Hooks(self._should_stop, [self._hear], side_channels))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @naming_arguments
    def learn(self, steps: int | None = None) -> Result:
        """Train until each behaviour has made `steps` more, or has passed max_steps. Then save."""
        if steps is not None and steps < 0:
            raise SettingsError(f"Cannot learn for {steps} steps. Give 0 or more.")
        with self._working(), self._showing_progress(steps):
            self._save_spaces()
            self._training.train(steps)
        trainers = self._training.session.coordinator.trainers
        for name, trainer in trainers.items():
            if (
                steps
                and trainer.stats.step > trainer.settings.max_steps
                and not trainer.wants_pause
            ):
                logger.warning("%r has reached max_steps. Raise that to train on.", name)
        folder = self._training.settings.checkpoint_settings.run_folder
        homes = {name: folder / layout.file_name(name) for name in trainers}
        return Result(
            folder,
            {name: path for name in homes if (path := layout.final_model(homes[name])).exists()},
            {name: path for name in homes if (path := homes[name] / layout.LATEST).exists()},
            {name: trainer.stats.step for name, trainer in trainers.items()},
            {name: trainer.stats.returns.mean_reward for name, trainer in trainers.items()},
            tuple(self._summaries),
        )

    @naming_arguments
    def get_weights(self) -> dict[str, dict[str, Array]]:
        """Copies of each behaviour's weights and normalisers, by name."""
        from tiltyard.runtime.weights import read_weights

        trainers = self._connected().trainers
        return {name: read_weights(trainer.chief.learner) for name, trainer in trainers.items()}

    @naming_arguments
    def set_weights(self, weights: Mapping[str, Mapping[str, ArrayLike]]) -> None:
        """Take all or some of what `get_weights` returns. The episodes under way start afresh."""
        from tiltyard.runtime.weights import checked_weights

        self._require_rest()
        coordinator = self._connected()
        trainers = coordinator.trainers
        _require_shown(weights, trainers)
        checked = {n: checked_weights(trainers[n].chief.learner, w) for n, w in weights.items()}
        for name, arrays in checked.items():
            trainers[name].take_weights(arrays)
        coordinator.reset_games()
        coordinator.saving.has_unsaved_work = True

    @naming_arguments
    def set_hyperparameters(self, *, behavior: str | None = None, **changes: Any) -> None:
        """Change learning_rate, beta, epsilon and the like, for one behaviour or for all."""
        self._require_rest()
        if behavior is not None:
            _require_shown([behavior], self._connected().trainers)
        settings = self._training.settings
        if any(each.is_auto for each in settings.behaviors_by_place.values()):
            settings = settings.replace(behaviors=self._connected().settings.behaviors)
        self._training.retune(retuned(settings, behavior, changes))

    @naming_arguments
    def set_env(
        self,
        env: Any = None,
        *,
        env_args: Sequence[str] | Mapping[str, Any] | None = None,
        environment_parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """Go on in another game, or in this one set up otherwise. What is not given stays."""
        self._require_rest()
        old = self._training.settings
        written = _as_config(old)
        if environment_parameters is not None:
            written["environment_parameters"] = dict(environment_parameters)
        new = load_settings(written, env=env, env_args=env_args)
        self._save_if_changed()
        changed = old.replace(
            env_settings=new.env_settings, environment_parameters=new.environment_parameters
        )
        # With the same seeds, a game that comes back would replay its episodes.
        self._training.change_game(with_later_seed(changed, old.env_settings.environments))
        self._has_saved_spaces = False

    @naming_arguments
    def close(self) -> None:
        """Save what is unsaved, and end the games."""
        self._is_closed = True
        try:
            self._save_if_changed()
        finally:
            self._training.close()

    def _connected(self) -> "Coordinator":
        if not self._is_busy:
            with self._working():
                self._training.connect()
        return self._training.session.coordinator

    def _save_if_changed(self) -> None:
        if self._training.is_open and self._training.session.coordinator.saving.has_unsaved_work:
            self._training.session.coordinator.finish()

    def _require_rest(self) -> None:
        if self._is_closed:
            raise SettingsError("This Trainer is closed. Make a new one with resume=True.")
        if self._is_busy:
            raise SettingsError("A callback cannot do that. Return False, and do it after learn().")

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._require_rest()
        self._is_busy, self._is_called_back = True, False
        try:
            with self._signal:
                yield
        finally:
            self._is_busy = False
        self._signal.pass_on()

    def _save_spaces(self) -> None:
        settings = self._training.settings
        env, options = settings.env_settings, settings.checkpoint_settings
        is_needed = str(env.env_path).startswith(OBJECT_PREFIX) and not options.inference
        if is_needed and not self._has_saved_spaces:
            from tiltyard.evaluation.spaces import save_spaces

            self._training.connect()  # a run that refuses this game must stay as it is
            save_spaces(options.run_folder, env)
            self._has_saved_spaces = True

    @contextmanager
    def _showing_progress(self, steps: int | None) -> Iterator[None]:
        if not (is_watched() if self._wants_progress is None else self._wants_progress):
            yield
            return
        shown: dict[str, Progress] = {}

        def read() -> dict[str, Progress]:
            if self._training.is_open:
                for name, trainer in self._training.session.coordinator.trainers.items():
                    stats, last = trainer.stats, trainer.settings.max_steps
                    goal = last if steps is None else min(stats.step + steps, last)
                    progress = shown.setdefault(name, Progress(0, goal))
                    progress.step, progress.mean_reward = stats.step, stats.returns.mean_reward
            return shown

        uses_editor = self._training.settings.env_settings.uses_editor
        line = ProgressLine(read, "Press Play in the Unity Editor." if uses_editor else "Starting.")
        self._line = line
        try:
            line.update()
            yield
        finally:
            self._line = None
            line.close()

    def _should_stop(self) -> bool:
        """The loop asks at every turn, so the line needs no thread of its own."""
        if self._line:
            self._line.update()
        return self._signal() or self._is_called_back

    def _hear(self, summary: Summary) -> None:
        self._summaries.append(summary)
        for callback in self._callbacks:
            answer = callback(summary)
            self._is_called_back |= answer is False or answer is np.False_


def _require_shown(behaviors: Iterable[str], shown: Collection[str]) -> None:
    for name in behaviors:
        if name not in shown:
            raise SettingsError(
                f"The game has shown no behaviour {name!r}, only {', '.join(shown)}. Use one of "
                "those names, which are the keys of get_weights()."
            )
