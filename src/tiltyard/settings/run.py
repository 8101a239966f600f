"""The settings of a whole run."""

import itertools
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterSettings, Sampler
from tiltyard.settings.section import Choice, Int, Section, Text, composed, dotted, local_path
from tiltyard.settings.tune import SearchRange

CONFIGURATION = "configuration.yaml"  # in a run folder
# They say what one command is to do, so no saved config may repeat them.
ONE_TIME_KEYS = ("force", "resume", "load_model", "inference", "lesson", "export_to")
WINDOWS_DEVICE = r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])\ *(\.|\Z)"

_INT32 = 2**31
_REFUSED_BY_WINDOWS = re.compile(rf'[<>:"|?*\x00-\x1f]|[. ]\Z|\A{WINDOWS_DEVICE}', re.IGNORECASE)


class Backend(Choice):
    AUTO = "auto"
    FUSED = "fused"
    TORCH = "torch"


class TorchSettings(Section):
    device: Text | None = Field(
        default=None,
        description="Where networks run: auto (the default), cpu, cuda, cuda:N or mps.",
    )
    cpu: bool = Field(
        default=False, description="Never touch a GPU, whatever the config's device is."
    )
    multi_gpu: bool = Field(
        default=False, description="Start a learner on each of this machine's GPUs."
    )
    threads: Int | None = Field(
        default=None,
        gt=0,
        description="Threads of each learner. Without it, its share of the cores.",
    )
    backend: Backend = Field(
        default=Backend.AUTO, description="The arithmetic: auto, fused or torch."
    )

    @field_validator("device")
    @classmethod
    def _names_a_device(cls, device: str | None) -> str | None:
        if device is not None and not re.fullmatch(r"[a-z]+(:\d+)?", device.strip().lower()):
            raise ValueError(f"{device!r} is no device; give auto, cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="after")
    def _gpus_are_allowed(self) -> Self:
        if self.multi_gpu and self.named_device not in (None, "cuda"):
            other = "cpu" if self.cpu else f"the device {self.device}"
            raise ValueError(f"multi_gpu uses every CUDA device; leave out either it or {other}")
        return self

    @property
    def named_device(self) -> str | None:
        """None leaves the choice to the run."""
        named = "cpu" if self.cpu else (self.device or "auto").strip().lower()
        if named == "auto":
            return "cuda" if self.multi_gpu else None
        return named


class LearnerScaling(Choice):
    SPLIT = "split"
    LINEAR = "linear"


class DistributedSettings(Section):
    num_learners: Int | None = Field(
        default=None, gt=0, description="Processes that share each gradient step; one if absent."
    )
    learner_scaling: LearnerScaling = Field(
        default=LearnerScaling.SPLIT,
        description="split shares one batch and buffer among the learners; linear gives each its "
        "own, and multiplies the learning rate.",
    )
    ray_address: Text | None = Field(
        default=None,
        min_length=1,
        description="A running Ray cluster to train on: HOST:PORT, or auto.",
    )

    def scaled(self, behavior: BehaviorSettings, learners: int) -> BehaviorSettings:
        """The settings under which one learner would do what all of these do together."""
        if self.learner_scaling is LearnerScaling.SPLIT:
            return behavior
        hyper = behavior.hyperparameters
        keys = ("batch_size", "buffer_size", "learning_rate")
        grown = {key: getattr(hyper, key) * learners for key in keys}
        return behavior.replace(hyperparameters=hyper.replace(**grown))


class CheckpointSettings(Section):
    run_id: Text = Field(default="ppo", min_length=1, description="The name of the run's folder.")
    results_dir: Text = Field(default="results", description="The folder that holds the runs.")
    resume: bool = Field(default=False, description="Continue the run.")
    force: bool = Field(default=False, description="Start afresh in a run folder that exists.")
    initialize_from: Text | None = Field(default=None, description="A run id to take weights from.")
    partial: bool = Field(
        default=False,
        description="With initialize_from or init_path: allow for observations and actions that "
        "were added since.",
    )
    export_to: Text | None = Field(
        default=None,
        min_length=1,
        description="A folder of your Unity project that gets the current model at every save.",
    )
    inference: bool = Field(default=False, description="Act without learning or saving.")
    num_runs: Int = Field(
        default=1, gt=0, description="Runs that share no seed, named RUN_ID-0 and so on."
    )
    lesson: Int | None = Field(
        default=None, ge=0, description="The lesson to start every curriculum in, counted from 0."
    )
    load_model: bool = Field(default=False, description="An old name of resume.")
    train_model: bool = Field(default=False, description="Obsolete: training is the default.")

    @property
    def run_folder(self) -> Path:
        return local_path(self.results_dir) / local_path(self.run_id)

    @property
    def export_folder(self) -> Path | None:
        if self.export_to is None or self.inference:
            return None
        return Path(os.path.expanduser(local_path(self.export_to)))  # noqa: PTH111 (Path's may raise)

    @model_validator(mode="after")
    def _one_run_exports(self) -> Self:
        if self.export_to is not None and self.num_runs > 1:
            raise ValueError("several runs would export over each other; leave out export_to")
        return self

    @property
    def runs(self) -> list[Self]:
        """One for each of `num_runs`."""
        ids = [f"{self.run_id}-{number}" for number in range(self.num_runs)]
        return [self.replace(run_id=each, num_runs=1) for each in ids] if ids[1:] else [self]

    def require_usable_run_id(self) -> None:
        parts = local_path(self.run_id).parts
        if not parts or ".." in parts or PureWindowsPath(self.run_id).anchor:
            raise SettingsError(
                f"The run id {self.run_id!r} is not a folder inside {self.results_dir}. Give "
                "--run-id a name, and --results-dir the folder that is to hold the run."
            )
        # A run that has such a name already must still open. Windows would open another folder.
        is_kept = os.name != "nt" and os.path.isdir(self.run_folder)  # noqa: PTH112
        if any(map(_REFUSED_BY_WINDOWS.search, parts)) and not is_kept:
            raise SettingsError(
                f"Windows refuses a folder named {self.run_id!r}. Choose a --run-id without "
                '< > : " | ? * or a final dot or space, and not a device such as CON or NUL.'
            )


class RunSettings(Section):
    default_settings: BehaviorSettings | None = Field(
        default=None, description="The keys that every behaviour starts from, listed or not."
    )
    behaviors: dict[str, BehaviorSettings] = Field(
        default_factory=dict, description="Each behaviour's keys, by its Behavior Name in Unity."
    )
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: dict[str, ParameterSettings] | None = Field(
        default=None, description="By name: a number, a sampler, a file or a curriculum."
    )
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    distributed_settings: DistributedSettings = DistributedSettings()
    stats_writers: tuple[Text, ...] = Field(
        default=(),
        description="wandb, mlflow, or your own writers, as MODULE:NAME or entry points.",
    )
    tune: dict[str, SearchRange] | None = Field(
        default=None,
        exclude=True,  # a run makes no use of it, so it does not save it
        description="For `tiltyard tune`: the settings to search, each named as --set names it.",
    )
    debug: bool = Field(default=False, description="Log more, and show tracebacks.")

    @property
    def behaviors_by_place(self) -> dict[str, BehaviorSettings]:
        """All the settings that a behaviour could get, by their place in the config."""
        defaults = {"default_settings": self.default_settings} if self.default_settings else {}
        return defaults | {dotted(("behaviors", n)): each for n, each in self.behaviors.items()}

    @property
    def defaults_can_be_written(self) -> bool:
        """A flat config's behaviour may lack a signal of `default`. Today it would inherit it."""
        inherited = self.default_settings.reward_signals.in_use if self.default_settings else {}
        return all(
            inherited.keys() <= each.reward_signals.in_use.keys()
            for each in self.behaviors.values()
        )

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

    def with_behavior(self, name: str, settings: BehaviorSettings | None = None) -> Self:
        """List a behaviour that the game has shown, so that the saved config names it."""
        return self.replace(behaviors={**self.behaviors, name: settings or self.for_behavior(name)})

    def with_sampler_seeds(self, run_seed: int) -> Self:
        """Give each unseeded sampler the next seed from `run_seed`, in file order."""
        if not self.environment_parameters:
            return self
        seeds = (seed % _INT32 for seed in itertools.count(run_seed))
        seeded = {}
        for name, parameter in self.environment_parameters.items():
            lessons = tuple(
                lesson.replace(value=lesson.value.replace(seed=next(seeds)))
                if isinstance(lesson.value, Sampler) and lesson.value.seed == -1
                else lesson
                for lesson in parameter.curriculum
            )
            seeded[name] = parameter.replace(curriculum=lessons)
        return self.replace(environment_parameters=seeded)

    def as_dict(self) -> dict[str, Any]:
        """Plain data that loads back to the same settings for every listed behaviour."""
        settings = self if self.defaults_can_be_written else self.replace(default_settings=None)
        return settings.model_dump(mode="json")

    def as_written(self) -> dict[str, Any]:
        """The same, as a config for another run."""
        written = self.as_dict()
        if not self.env_settings.fixed_ports:
            del written["env_settings"]["base_port"]  # to name one is to ask for it
        return written

    def as_given(self) -> dict[str, Any]:
        """Keys that were left out stay out, so that they still follow the keys that they follow."""
        given = self.model_dump(mode="json", exclude_unset=True)
        if self.default_settings:  # a behaviour would inherit any key that it lacks
            whole = self.as_dict()
            given |= {key: whole[key] for key in ("default_settings", "behaviors")}
        return {key: value for key, value in given.items() if value}

    def as_saved(self) -> dict[str, Any]:
        """Every key, for the run's own configuration.yaml."""
        saved = self.as_written()
        for key in ONE_TIME_KEYS:
            del saved["checkpoint_settings"][key]
        return saved
