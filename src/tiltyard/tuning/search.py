"""What Optuna decides: the next values, and which trials to prune.

Each answer comes from a new in-memory study, so that the record is the only state. Optuna is given
ranks, since a score has two parts, and since its sampler uses only the order.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.pruners import MedianPruner
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

from tiltyard.tuning.record import State, StudyRecord, Trial, ranks
from tiltyard.tuning.space import Dimension, Rounding

_RANDOM_TRIALS = 6  # before the sampler begins to learn from the others
_DRAWS = 200  # after so many repeats, the space counts as exhausted
_FEWEST_TO_COMPARE = 3
_FIRST_TENTH_TO_PRUNE = 4  # a slow start often ends well


def suggest(record: StudyRecord) -> dict[str, Any] | None:
    """Values that no trial has had yet, or None if there are no more."""
    seed = (record.seed * 1000 + len(record.trials)) % 2**32
    distributions = {each.name: _distribution(each) for each in record.space}
    with _quiet():
        sampler = TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        study, at_random = _study(record, sampler), RandomSampler(seed)
        for _ in range(_DRAWS):
            drawn = study.ask(distributions).params
            values = {each.name: each.value_at(drawn[each.name]) for each in record.space}
            if all(values != trial.values for trial in record.trials):
                return values
            study.sampler = at_random
    return None


def should_prune(record: StudyRecord, trial: Trial) -> bool:
    """Whether its best so far is below the median that finished trials had at this point."""
    finished = record.finished
    rank = ranks(score for each in (*finished, trial) for score in each.curve.values())

    def curve(of: Trial) -> dict[int, float]:
        return {tenth: rank[score] for tenth, score in of.curve.items()}

    pruner = MedianPruner(
        n_startup_trials=_FEWEST_TO_COMPARE,
        n_warmup_steps=_FIRST_TENTH_TO_PRUNE,
        n_min_trials=_FEWEST_TO_COMPARE,
    )
    with _quiet():
        study = optuna.create_study(direction="maximize")
        study.add_trials(create_trial(value=0, intermediate_values=curve(t)) for t in finished)
        running = create_trial(state=TrialState.RUNNING, intermediate_values=curve(trial))
        return bool(pruner.prune(study, running))


def _study(record: StudyRecord, sampler: BaseSampler) -> optuna.Study:
    """Pruned and failed trials are in it as poor ones, or the search would go back to them."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    rank = ranks(map(record.standing, record.ended))
    distributions = {each.name: _distribution(each) for each in record.space}
    for trial in record.trials:
        if params := _params(record.space, trial):
            is_open = trial.state is State.OPEN
            study.add_trial(
                create_trial(
                    state=TrialState.RUNNING if is_open else TrialState.COMPLETE,
                    value=None if is_open else rank[record.standing(trial)],
                    params=params,
                    distributions=distributions,
                )
            )
    return study


def _params(space: Sequence[Dimension], trial: Trial) -> dict[str, Any] | None:
    """None for the user's own config, if it has no place in the space."""
    places = {each.name: each.place_of(trial.values.get(each.name)) for each in space}
    return None if None in places.values() else places


def _distribution(dimension: Dimension) -> BaseDistribution:
    """A choice goes by its index, since it may be a list or a mapping."""
    if dimension.choices:
        return CategoricalDistribution(range(len(dimension.choices)))
    if dimension.rounding is Rounding.WHOLE:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


@contextmanager
def _quiet() -> Iterator[None]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        yield
