"""`torch_settings` and `distributed_settings`: what the arithmetic runs on."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.section import Choice, Int, Section, Text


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
