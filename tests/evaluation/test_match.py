from contextlib import closing

import numpy as np
import pytest
from scipy.stats import multinomial

from tests.evaluation.models import constant_actor, random_actor, save
from tests.support.builds import free_port, running_player
from tiltyard.envs.pool import open_pool
from tiltyard.envs.scenes import make_scene
from tiltyard.errors import GameError
from tiltyard.evaluation.estimates import score_interval
from tiltyard.evaluation.evaluator import evaluate
from tiltyard.evaluation.match import Side, play_match
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.specs import (
    ActionSpec,
    BehaviorKey,
    BehaviorSpec,
    EnvRestart,
    EnvStep,
    ObservationSpec,
    Step,
)

SPEC = BehaviorSpec((ObservationSpec("", (1,)),), ActionSpec(continuous=1))
LEFT, RIGHT = BehaviorKey("Arm", 3), BehaviorKey("Arm", 1)


def records(ended=(), deciding=(), reward=0.0, group=0, interrupted=False):
    """The agents that have `ended` get the reward, which in a group is the group's."""
    rows = len(ended) + len(deciding)
    rewards = np.float32([reward] * len(ended) + [0] * len(deciding))
    return Step(
        SPEC,
        len(ended),
        np.int32([*ended, *deciding]),
        (np.zeros((rows, 1), np.float32),),
        rewards * (not group),
        np.full(len(ended), interrupted),
        np.ones((len(deciding), 0), bool),
        np.full(rows, group, np.int32),
        rewards * bool(group),
    )


class Scripted:
    """One environment. `script` yields its steps, and is sent each key's first action."""

    def __init__(self, script):
        self._script = script

    def reset(self):
        self._steps, self._actions = self._script(), None

    def receive(self, timeout):
        restart = [EnvRestart(0)] if self._actions is None else []
        return [*restart, EnvStep(0, self._steps.send(self._actions))]

    def reply(self, env_id, actions):
        self._actions = {key: rows.continuous[0, 0] for key, rows in actions.items()}


def wrestling(left=LEFT, right=RIGHT, handicap=0.0, pay=np.sign, interrupted=False):
    """The greater action wins, in one step."""

    def script():
        actions = yield {left: records([], [0]), right: records([], [1])}
        while True:
            lead = actions[left] + handicap - actions[right]
            actions = yield {
                left: records([0], [0], pay(lead), interrupted=interrupted),
                right: records([1], [1], pay(-lead), interrupted=interrupted),
            }

    return Scripted(script)


@pytest.fixture
def arm(tmp_path):
    return lambda name, strength: save(tmp_path / f"{name}.onnx", constant_actor(SPEC, [strength]))


def match(model, opponent, pool, games=10):
    return play_match(model, opponent, {}, games, deterministic=True, pool=pool)


def test_the_stronger_model_wins_on_both_sides(arm):
    strong, weak = arm("strong", 2), arm("weak", 1)

    won, lost = match(strong, weak, wrestling(), games=9), match(weak, strong, wrestling())

    assert won.sides == (Side(1, ("Arm",), 5, 0, 0), Side(3, ("Arm",), 5, 0, 0))
    assert (won.score, lost.score, lost.losses) == (1, 0, 10)
    assert match(weak, weak, wrestling())[:3] == (0, 10, 0)


def test_swapping_cancels_the_advantage_of_a_side(arm):
    result = match(arm("strong", 2), arm("weak", 1), wrestling(handicap=9))

    assert [side[2:] for side in result.sides] == [(0, 0, 5), (5, 0, 0)]
    assert result.score == 0.5


def test_in_an_asymmetric_game_each_behaviour_meets_the_other_of_the_opponent(arm, tmp_path):
    for name, strength in {"a/Striker": 2, "a/Goalie": 1, "b/Striker": 1, "b/Goalie": 0}.items():
        arm(name, strength)
    game = wrestling(BehaviorKey("Striker", 0), BehaviorKey("Goalie", 1))

    result = match(tmp_path / "a", tmp_path / "b", game)

    assert result.sides == (Side(0, ("Striker",), 5, 0, 0), Side(1, ("Goalie",), 0, 5, 0))
    assert result.score == 0.75


def test_a_group_plays_one_game_that_ends_with_its_last_member(arm):
    keeper = BehaviorKey("Keeper", LEFT.team)

    def script():
        left, right = {"group": 1}, {"group": 2}
        yield {LEFT: records([], [0], **left), keeper: records([], [1], **left)}
        while True:  # the teams take turns; one of the winners falls early, and one comes late
            yield {RIGHT: records([], [5, 6], **right)}
            yield {LEFT: records([0], [], -5, **left), keeper: records([], [1, 2], **left)}
            yield {
                LEFT: records([], [0], **left),
                keeper: records([1, 2], [1], 1, **left),
                RIGHT: records([5, 6], [], -1, **right),
            }

    model = arm("any", 0)
    result = match(model, model, Scripted(script), games=6)

    assert result.sides == (Side(1, ("Arm",), 0, 0, 3), Side(3, ("Arm", "Keeper"), 3, 0, 0))


def test_a_game_that_is_cut_short_is_a_draw(arm):
    assert match(arm("strong", 2), arm("weak", 1), wrestling(interrupted=True)).draws == 10


def test_rewards_that_never_tell_of_a_loss_bring_a_warning(arm, caplog):
    strong, weak = arm("strong", 2), arm("weak", 1)
    match(weak, strong, wrestling())
    assert not caplog.text

    match(weak, strong, wrestling(pay=lambda lead: lead > 0))
    assert "No game of either team ended with a negative reward" in caplog.text


def test_it_needs_exactly_two_teams(arm):
    def three_teams():
        yield {BehaviorKey("Arm", team): records([], [team]) for team in range(3)}

    model = arm("any", 0)
    with pytest.raises(GameError, match=r"have the Team Id 0\."):
        match(model, model, wrestling(BehaviorKey("A"), BehaviorKey("B")))
    with pytest.raises(GameError, match="have the Team Id 0 or 1 or 2"):
        match(model, model, Scripted(three_teams))


def test_a_seed_fixes_a_match(tmp_path):
    model = save(tmp_path / "Duel.onnx", random_actor(make_scene("duel", 0).spec))

    def result(seed):
        return play_match(model, model, {"env_path": "scene:duel", "seed": seed}, 200)

    assert result(1) == result(1) != result(2)


def test_one_connection_to_the_editor_serves_matches_and_evaluations(tmp_path, arm, caplog):
    spec = BehaviorSpec((ObservationSpec("vector", (2,)),), ActionSpec(1, branches=(3, 2)))
    model, port = save(tmp_path / "fit.onnx", constant_actor(spec, [0, 9, 5, 0, 0, 9])), free_port()
    pool = open_pool(EnvSettings(editor_port=port), EngineSettings(), [0], 0, tmp_path, {})

    with running_player(port, "--scene", "teams"), closing(pool):
        assert match(model, model, pool, games=4).games == 4
        with pytest.raises(GameError, match="does not fit"):
            match(model, arm("unfit", 0), pool)
        [result] = evaluate(model, {}, 8, deterministic=True, pool=pool).values()

    assert result.own_return == (7, 0)  # so no episode was joined half-way
    assert "in the middle" not in caplog.text


@pytest.mark.parametrize("chances", [(0.5, 0, 0.5), (0.95, 0, 0.05), (0.1, 0.88, 0.02)])
def test_the_interval_holds_the_true_score_19_times_in_20(chances):
    outcomes = [
        (wins, draws, 60 - wins - draws) for wins in range(61) for draws in range(61 - wins)
    ]
    lows, highs = np.array([score_interval(*each) for each in outcomes]).T
    score = chances[0] + chances[1] / 2

    covered = multinomial(60, chances).pmf(outcomes) @ ((lows <= score) & (score <= highs))

    assert 0.94 < covered < 0.99
