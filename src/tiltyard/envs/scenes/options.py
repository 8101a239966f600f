"""The key=value words that a built-in scene takes from --env-args."""

from collections.abc import Sequence

from pydantic import Field, ValidationError

from tiltyard.errors import SettingsError
from tiltyard.settings.section import Section


class SceneOptions(Section):
    """Each description completes the advice "give ..." for a wrong value."""

    agents: int = Field(default=1, ge=1, le=100_000, description="a whole number from 1 to 100000")
    fresh_ids: bool = Field(default=False, description="true or false")
    substeps: int = Field(default=1, ge=1, description="a whole number above 0")


def read_options(words: Sequence[str], defaults: SceneOptions) -> SceneOptions:
    """A scene takes `fresh_ids` and the options that its `defaults` set."""
    known = sorted({"fresh_ids", *defaults.model_fields_set})
    values = defaults.model_dump()
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key not in known:
            raise SettingsError(
                f"--env-args has {word!r}, which this scene does not take. Write key=value, "
                f"where the key is one of: {', '.join(known)}. "
                "Everything after --env-args goes to the scene, so put other flags before it."
            )
        values[key] = value
    try:
        return SceneOptions.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        expected = SceneOptions.model_fields[key].description
        raise SettingsError(f"--env-args has {key}={values[key]}; give {expected}.") from None
