"""Studies that run in a test's directory, and records made by hand."""

import csv

import yaml

from tiltyard.cli.main import main
from tiltyard.settings.load import load_settings
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.record import Score, State, StudyRecord, Trial
from tiltyard.tuning.space import Dimension

RATE = "hyperparameters.learning_rate"
RATES = Dimension(name=RATE, low=1e-5, high=1e-1, log=True)


class Studies:
    """The study `run`, where `Results` has its run."""

    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "run"

    def tune(self, source, *flags):
        """Return the exit status. Without a `source`, the line has no config."""
        config = self.directory / "config.yaml"
        config.write_text(yaml.safe_dump(source, sort_keys=False))
        words = [*[config] * bool(source), "--results-dir", self.directory, "--run-id", "run"]
        return main(["tune", *map(str, [*words, *flags])])

    @property
    def record(self):
        return StudyFolder(self.path).read()

    @property
    def states(self):
        exists = (self.path / "study.json").exists()
        return [trial.state for trial in self.record.trials] if exists else []

    @property
    def best(self):
        return load_settings(self.path / "best.yaml", {})

    @property
    def table(self):
        with (self.path / "trials.csv").open(newline="", encoding="utf-8-sig") as table:
            return list(csv.DictReader(table))

    def settings_of(self, run):
        return load_settings(self.path / "trials" / str(run) / "configuration.yaml", {})


def record_of(*trials, space=(RATES,), seed=0):
    """Each trial is a dict of fields. It is finished unless that says otherwise."""
    record = StudyRecord(config={"default_settings": {}}, seed=seed, space=list(space))
    for number, fields in enumerate(trials):
        record.trials.append(Trial(number=number, **{"state": State.FINISHED, **fields}))
    return record


def scored(value, lessons=0, **fields):
    return {"score": Score(lessons, value), **fields}
