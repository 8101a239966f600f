"""Recognises the files of ML-Agents 0.17 and earlier, which cannot be read yet."""

from collections.abc import Mapping
from typing import Any

from tiltyard.errors import SettingsError
from tiltyard.settings.run import RunSettings

_TO_PARAMETERS = "Write it as `environment_parameters` in the trainer's config"


def refuse_older_format(written: Mapping[str, Any], source: str) -> None:
    if found := _older_format(written):
        kind, cure = found
        raise SettingsError(f"{source} is {kind}. That older format is not supported yet. {cure}.")


def _older_format(written: Mapping[str, Any]) -> tuple[str, str] | None:
    for key in ("curriculum", "parameter_randomization"):
        if isinstance(written.get(key), Mapping) and written[key]:
            kind = f"in the layout of ML-Agents 0.17, with `{key}` at the top level"
            return kind, "Write that section as `environment_parameters`"
    if written.keys() & RunSettings.model_fields.keys():
        return None
    inner = {key for entry in written.values() if isinstance(entry, Mapping) for key in entry}
    if "thresholds" in inner or "thresholds" in written:
        return "a curriculum file of ML-Agents 0.16 or earlier", _TO_PARAMETERS
    if "sampler-type" in inner or "resampling-interval" in written:
        return "a sampler file of ML-Agents 0.16 or earlier", _TO_PARAMETERS
    if inner & {"trainer", "batch_size", "hidden_units", "use_recurrent"} and not (
        written.keys() & {"hyperparameters", "network_settings"}
    ):
        return "a flat trainer config of ML-Agents 0.16 or earlier", (
            "Put each behaviour under `behaviors` and `default` under `default_settings`, rename "
            "`trainer` to `trainer_type`, and group the keys under `hyperparameters` and "
            "`network_settings`"
        )
    return None
