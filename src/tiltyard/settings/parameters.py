"""`environment_parameters`: samplers, and the lessons of a curriculum."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tiltyard.settings.section import Choice, Float, Int, Section, Text, composed


class SamplerType(Choice):
    CONSTANT = "constant"
    UNIFORM = "uniform"
    GAUSSIAN = "gaussian"
    MULTI_RANGE = "multirangeuniform"


class _Sampler(Section):
    sampler_type: ClassVar[SamplerType]
    seed: Int = Field(
        default=-1, ge=-(2**31), lt=2**31, description="-1 derives it from the run's seed."
    )


class ConstantSampler(_Sampler):
    sampler_type = SamplerType.CONSTANT
    value: Float = 0.0

    def __str__(self) -> str:
        return f"Float: value={self.value}"


class UniformSampler(_Sampler):
    sampler_type = SamplerType.UNIFORM
    min_value: Float = 0.0
    max_value: Float = 1.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _require_order(self.min_value, self.max_value)
        return self

    def __str__(self) -> str:
        return f"Uniform sampler: min={self.min_value}, max={self.max_value}"


class GaussianSampler(_Sampler):
    sampler_type = SamplerType.GAUSSIAN
    mean: Float = 1.0
    st_dev: Float = 1.0

    def __str__(self) -> str:
        return f"Gaussian sampler: mean={self.mean}, stddev={self.st_dev}"


class MultiRangeSampler(_Sampler):
    sampler_type = SamplerType.MULTI_RANGE
    intervals: tuple[tuple[Float, Float], ...] = Field(default=((0.0, 1.0),), min_length=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for low, high in self.intervals:
            _require_order(low, high)
        return self

    def __str__(self) -> str:
        return f"MultiRangeUniform sampler: intervals={[list(pair) for pair in self.intervals]}"


def _require_order(low: float, high: float) -> None:
    if low > high:
        raise ValueError(f"the minimum {low:g} is above the maximum {high:g}; swap them")


Sampler = ConstantSampler | UniformSampler | GaussianSampler | MultiRangeSampler

SAMPLERS: dict[SamplerType, type[Sampler]] = {
    sampler.sampler_type: sampler
    for sampler in (ConstantSampler, UniformSampler, GaussianSampler, MultiRangeSampler)
}


class WrittenSampler(Section):
    sampler_type: SamplerType
    sampler_parameters: Sampler

    @field_validator("sampler_parameters", mode="wrap")
    @classmethod
    def _of_this_type(cls, keys: Any, _: Any, info: ValidationInfo) -> Sampler:
        if "sampler_type" not in info.data:
            return ConstantSampler()  # the wrong sampler_type is the problem to report
        return SAMPLERS[info.data["sampler_type"]].model_validate(keys)


def _read_sampler(written: Any) -> Sampler:
    if isinstance(written, Sampler):
        return written
    if isinstance(written, dict):
        return WrittenSampler.model_validate(written).sampler_parameters
    return ConstantSampler(value=TypeAdapter(Float).validate_python(written))


def _write_sampler(sampler: Sampler) -> dict[str, Any]:
    return {
        "sampler_type": sampler.sampler_type.value,
        "sampler_parameters": sampler.model_dump(mode="json"),
    }


class Measure(Choice):
    REWARD = "reward"
    PROGRESS = "progress"
    GROUP_REWARD = "group_reward"
    ELO = "elo"


class CompletionCriteria(Section):
    behavior: Annotated[Text, AfterValidator(composed)] = Field(
        description="The behaviour whose results count."
    )
    measure: Measure = Field(default=Measure.REWARD, description="What must exceed the threshold.")
    threshold: Float = Field(
        default=0.0, description="A mean reward, a share of max_steps, or a rating."
    )
    min_lesson_length: Int = Field(default=0, ge=0, description="Finished episodes needed first.")
    signal_smoothing: bool = Field(default=True, description="Smooth the reward measure.")
    require_reset: bool = Field(default=False, description="Reset the game when this lesson ends.")

    @model_validator(mode="after")
    def _progress_is_a_share(self) -> Self:
        if self.measure is Measure.PROGRESS and not 0 <= self.threshold <= 1:
            raise ValueError("a progress threshold is a share of max_steps; give 0 to 1")
        return self


class Lesson(Section):
    name: Text
    value: Annotated[Sampler, PlainValidator(_read_sampler), PlainSerializer(_write_sampler)]
    completion_criteria: CompletionCriteria | None = None


class ParameterSettings(Section):
    """A number or a sampler is a curriculum of one lesson. The last lesson never ends."""

    curriculum: tuple[Lesson, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _lessons_can_end(self) -> Self:
        for lesson in self.curriculum[:-1]:
            if lesson.completion_criteria is None:
                raise ValueError(
                    f"lesson {lesson.name!r} can never end; give it completion_criteria"
                )
        return self


def read_parameter(name: str, written: Any) -> ParameterSettings:
    if isinstance(written, ParameterSettings) or (
        isinstance(written, dict) and "curriculum" in written
    ):
        return ParameterSettings.model_validate(written)
    return ParameterSettings(curriculum=(Lesson(name=name, value=_read_sampler(written)),))
