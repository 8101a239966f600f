"""The `tune` section: the values that `tiltyard tune` may give a setting."""

from typing import Any, Self

from pydantic import Field, model_validator

from tiltyard.settings.section import Float, Section


class SearchRange(Section):
    min: Float | None = Field(default=None, description="The lowest value to try.")
    max: Float | None = Field(default=None, description="The highest value to try.")
    log: bool = Field(default=False, description="Give each power of ten the same chance.")
    choices: tuple[Any, ...] = Field(
        default=(), description="The values to try, in place of a range. A bare list means this."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_list_holds_choices(cls, written: Any) -> Any:
        if isinstance(written, list):
            return {"choices": written}
        if not (isinstance(written, dict) and written.keys() & cls.model_fields.keys()):
            raise ValueError(
                "name one setting as --set does, and give it a list or a range, as in "
                "`hyperparameters.epsilon: {min: 0.1, max: 0.3}`"
            )
        return written

    @model_validator(mode="after")
    def _has_several_values(self) -> Self:
        if self.min is None and self.max is None and not self.log:
            if len(self.choices) < 2:
                raise ValueError("give two or more values to choose from, or min and max")
        elif self.choices:
            raise ValueError("give either choices, or min and max")
        elif self.min is None or self.max is None or self.min >= self.max:
            raise ValueError("give a min, and a max that is above it")
        elif self.log and self.min <= 0:
            raise ValueError("log needs a min above 0")
        return self
