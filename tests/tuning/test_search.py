"""Choosing values, pruning, ranking, and telling which settings mattered."""

import math
from statistics import median

import pytest

from tests.tuning.studies import RATE, RATES, record_of, scored
from tiltyard.tuning.importance import importances
from tiltyard.tuning.record import Score, State, Trial
from tiltyard.tuning.search import should_prune, suggest
from tiltyard.tuning.space import Dimension

IDLE = [Dimension(name="beta", low=0, high=1), Dimension(name="kind", choices=["a", "b", [1]])]


def searched(count, outcome, space=(RATES,)):
    record = record_of(space=space)
    for number in range(count):
        values = suggest(record)
        fields = {"state": State.FINISHED, **outcome(math.log10(values[RATE]))}
        record.trials.append(Trial(number=number, values=values, **fields))
    return record


def test_the_search_closes_in_on_the_best_value():
    record = searched(30, lambda power: scored(-abs(power + 4)))

    # Of random draws, half would be 1 or more away.
    assert median(-trial.score.value for trial in record.trials[15:]) < 0.5


def test_the_search_keeps_away_from_values_that_fail():
    record = searched(30, lambda power: scored(1) if power < -4 else {"state": State.FAILED})

    # Three quarters of random draws would fail.
    assert [trial.state for trial in record.trials[15:]].count(State.FAILED) < 7


def test_no_combination_is_tried_twice():
    record = record_of(scored(0, values={"kind": "own"}), space=IDLE[1:])

    while values := suggest(record):
        record.trials.append(Trial(number=len(record.trials), values=values))

    assert sorted(str(trial.values["kind"]) for trial in record.trials) == ["[1]", "a", "b", "own"]


@pytest.mark.parametrize(
    ("finished", "tenth", "score", "is_pruned"),
    [
        (3, 4, Score(1, 1.5), True),
        (3, 4, Score(1, 2.5), False),
        (3, 3, Score(1, 1.5), False),  # too early to tell
        (2, 4, Score(1, 0.0), False),  # too few to compare it with
        (3, 4, Score(2, -9), False),  # a later lesson is harder
        (3, 4, Score(0, 99), True),
    ],
)
def test_a_trial_below_the_median_is_pruned(finished, tenth, score, is_pruned):
    others = [scored(9, curve={3: Score(1, n), 4: Score(1, n)}) for n in (1, 2, 3)[:finished]]
    record = record_of(*others, {"state": State.OPEN, "curve": {tenth: score}})

    assert should_prune(record, record.trials[-1]) is is_pruned


def order(record):
    return [trial.number for trial in record.ranking]


def test_lessons_count_before_returns_and_a_failure_comes_last():
    record = record_of({"state": State.FAILED}, scored(10, 0), scored(-1, 1), scored(0, 1))

    assert order(record) == [3, 2, 1, 0]


def test_a_pruned_trial_comes_after_those_that_were_ahead_of_it():
    behind, fading, rising = (
        scored(final, curve={4: Score(0, early)}) for early, final in [(1, 2), (9, 4), (8, 20)]
    )
    pruned = scored(5, state=State.PRUNED, curve={4: Score(0, 5)})

    assert order(record_of(behind, pruned, fading, rising)) == [3, 2, 1, 0]


def test_fresh_seeds_overturn_a_lucky_trial():
    lucky = scored(20, reruns={0: Score(0, 12), 1: Score(0, 10)})
    steady = scored(15, reruns={0: Score(0, 14), 1: Score(0, 10)})
    fragile = scored(16, reruns={0: Score(0, 19), 1: None})

    assert order(record_of(lucky, steady, fragile, scored(14.5))) == [1, 0, 2, 3]


def test_fresh_seeds_count_only_once_every_leader_has_had_one():
    assert order(record_of(scored(1, reruns={0: Score(0, 50)}), scored(2))) == [1, 0]


def test_the_setting_that_made_the_difference_comes_first():
    shares = importances(searched(20, lambda power: scored(-abs(power + 3)), [*IDLE, RATES]))

    assert next(iter(shares)) == RATE
    assert shares[RATE] > 0.5


@pytest.mark.parametrize(("count", "outcome"), [(7, scored), (10, lambda _: scored(1))])
def test_few_trials_or_equal_scores_tell_nothing(count, outcome):
    assert importances(searched(count, outcome)) == {}
