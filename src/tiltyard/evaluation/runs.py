"""Finding the runs that paths stand for, and telling which are seeds of one experiment."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.settings.document import read_document
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import RunSettings

# Keys of a config that bear on neither learning nor speed, and the seeds.
BOOKKEEPING = {
    *("seed", "run_id", "results_dir", "num_runs", "base_port", "editor_port", "timeout_wait"),
    *("resume", "force", "inference", "lesson", "load_model", "train_model", "debug"),
    *("stats_writers", "export_to"),
}
_MAY_VARY_AMONG_SEEDS = {*BOOKKEEPING, "no_graphics", "torch_settings"}
_SEEDED = re.compile(r"(.+)-\d+")


def labelled_behaviors(paths: Sequence[Path]) -> dict[Path, str]:
    """The folder of each behaviour that has recorded statistics, with the label of its run."""
    runs = [run for path in paths for run in _matches(path)]
    directories = list(dict.fromkeys(d for run in runs for d in _behavior_dirs(run)))
    labels = _labels([directory.parent for directory in directories])
    return {directory: labels[directory.parent] for directory in directories}


def saved_settings(run: Path) -> RunSettings:
    """What an older config does not list has its default. Raises SettingsError."""
    return load_settings(run / layout.CONFIGURATION, {}, quietly=True)


def _matches(path: Path) -> list[Path]:
    """Windows' shells leave * and ? to the program. Brackets stand for themselves."""
    pattern = str(path).replace("[", "[[]")
    found = [] if path.exists() else map(Path, glob.glob(pattern))  # noqa: PTH207 (it may be absolute)
    return sorted(filter(Path.is_dir, found), key=_by_number) or [path]


def _behavior_dirs(path: Path) -> list[Path]:
    """All below `path`. If it does not exist, it may be the id that --num-runs was given."""
    path = path.resolve()
    roots = [path] if path.exists() else [p for p in path.parent.glob("*") if _family(p) == path]
    places = {file.parent for root in roots for file in root.rglob(f"{layout.EVENTS}*")}
    found = [
        place
        for place in places
        if layout.event_files(place)
        and layout.LOGS not in place.relative_to(path.parent).parts
        # Directly in a run's folder, that is the name of a behaviour.
        and (place.name != layout.INFERENCE or place.with_name(layout.CONFIGURATION).exists())
    ]
    if not found:
        fault = "holds no TensorBoard events of training" if roots else "does not exist"
        raise CheckpointError(f"{path} {fault}. Give a run's folder, such as results/RUN_ID.")
    return sorted(found, key=_by_number)


def _by_number(path: Path) -> list[str]:
    """So that trial 2 comes before trial 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _family(run: Path) -> Path:
    """Seeds count from 0. Without a run ID-0, ID-1 and ID-2 are more likely two experiments."""
    seeded = _SEEDED.fullmatch(run.name)
    if seeded and run.with_name(f"{seeded[1]}-0").is_dir():
        return run.with_name(seeded[1])
    return run


def _experiment(run: Path) -> Any:
    """What its saved config shares with those of other seeds."""

    def essence(data: Any) -> Any:
        if isinstance(data, dict):
            return {
                k: essence(value) for k, value in data.items() if k not in _MAY_VARY_AMONG_SEEDS
            }
        return list(map(essence, data)) if isinstance(data, list) else data

    path = run / layout.CONFIGURATION
    try:
        return essence(read_document(path)) if path.exists() else None
    except SettingsError:
        return run  # like no other


def _labels(runs: Sequence[Path]) -> dict[Path, str]:
    """Seeds of one experiment share a label, with as much of the path as tells it from others."""
    named = {run: run for run in runs}
    families = {run: _family(run) for run in sorted(named, key=_by_number) if _family(run) != run}
    experiments = {run: _experiment(run) for run in families}
    for run, family in families.items():
        members = [other for other in families if families[other] == family]
        seeds = [m.name.rpartition("-")[2] for m in members if experiments[m] == experiments[run]]
        numbers = "*" if len(seeds) == len(members) > 1 else ",".join(seeds)
        named[run] = run.with_name(f"{family.name}-{numbers}")
    names = set(named.values())

    def shortest(name: Path) -> str:
        depth = 1
        while any(other.parts[-depth:] == name.parts[-depth:] for other in names - {name}):
            depth += 1
        return "/".join(name.parts[-depth:])

    return {run: shortest(name) for run, name in named.items()}
