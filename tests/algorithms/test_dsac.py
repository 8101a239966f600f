import numpy as np
import pytest
import torch

from tests.support.experience import Script
from tests.support.learning import build, give, gradient_steps, reported
from tiltyard.algorithms.dsac import ATOMS, SUPPORT, projected, shifted
from tiltyard.experience.buffer import unpack
from tiltyard.experience.rollout import TERMINAL, TRAJECTORY, Rollout, row_type
from tiltyard.networks.layers import Inputs
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

SMALL = {"batch_size": 16, "buffer_init_steps": 0, "critic_hidden_units": 16, "steps_per_update": 1}
HALF = {"extrinsic": {"gamma": 0.5}}


def test_a_return_is_shared_between_the_two_atoms_beside_it():
    returns = torch.full((ATOMS,), 0.05)
    returns[0] = 99
    chances = torch.zeros(ATOMS)
    chances[:2] = torch.tensor([0.2, 0.8])

    shares = projected(chances, returns)

    assert shares[[25, 26, 50]].tolist() == pytest.approx([0.6, 0.2, 0.2], abs=1e-5)
    assert shares.sum() == pytest.approx(1)


def test_a_shift_repeats_the_pixels_at_the_edge():
    image = np.arange(9, dtype=np.uint8).reshape(1, 1, 3, 3)

    assert shifted(image, np.array([[1, -1]]))[0, 0].tolist() == [[1, 2, 2], [1, 2, 2], [4, 5, 5]]


@pytest.mark.parametrize(("ending", "last"), [("terminal", 0), ("interrupted", 1), (None, 1)])
def test_a_target_sums_rewards_across_cuts_and_stops_at_what_is_known(ending, last):
    raw = {"normalize": False}
    dsac, _ = build("dsac", SMALL | {"n_step": 3}, reward_signals=HALF, network_settings=raw)
    script = Script(horizon=2)
    for marks in ([10, 20, 30], [40, 50]):  # each mark pays a tenth of itself
        give(dsac, script.play(marks, ending if marks[0] == 40 else None))

    batch = dsac._batch(np.arange(4), made=0)

    assert batch.rewards[:, 0].tolist() == [2 + 3 / 2 + 4 / 4, 3 + 4 / 2 + 5 / 4, 4 + 5 / 2, 5]
    assert batch.discounts[:, 0].tolist() == [1 / 8, last / 8, last / 4, last / 2]
    assert batch.next_observations[0][: 1 + 3 * last, 0].tolist() == [40, *[50] * 3 * last]


@pytest.mark.parametrize(("ending", "expected"), [("terminal", 0.1), ("interrupted", 0.2)])
def test_the_critics_learn_the_return_in_the_rewards_own_units(ending, expected):
    dsac, setup = build("dsac", SMALL | {"learning_rate": 0.01, "tau": 0.1}, reward_signals=HALF)
    script = Script()
    for _ in range(30):
        give(dsac, script.play([1, 1], ending))
    gradient_steps(dsac, 300)
    reported(setup)

    gradient_steps(dsac, 310)

    assert reported(setup)["Policy/Extrinsic Value"] == pytest.approx(expected, rel=0.1)
    assert np.abs(SUPPORT).max() * dsac.scales[0] > expected


def bandit(spec, random, pay, count=600):
    """Episodes of one step, with random actions."""
    rows = np.zeros(2 * count, row_type(spec, build("dsac", {})[1].settings.network_settings))
    steps = rows[::2]
    steps["obs_0"] = random.choice([-1, 1], (count, 1))
    steps["continuous"] = random.uniform(-1, 1, steps["continuous"].shape)
    steps["discrete"], steps["allowed"] = random.integers(2, size=(count, 2)), True
    steps["reward"] = pay(steps["obs_0"][:, 0], steps["continuous"][:, 0], *steps["discrete"].T)
    trajectories = np.zeros(count, TRAJECTORY)
    trajectories["steps"], trajectories["ending"] = 1, TERMINAL
    return Rollout(rows, trajectories)


MIXED = BehaviorSpec((ObservationSpec("side", (1,)),), ActionSpec(1, (2, 2)))


def best_actions(dsac):
    head, _ = dsac.model.average(Inputs([torch.tensor([[-1.0], [1.0]])]))
    return head[:, 0].tanh().tolist(), head[:, 2:].view(2, 2, 2).argmax(2).tolist()


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_mixed_actions_are_learned_alike_whatever_the_size_of_the_rewards(size):
    dsac, _ = build("dsac", SMALL | {"batch_size": 64, "learning_rate": 0.005}, spec=MIXED)

    def pay(side, push, first, second):
        return size * (-np.square(push - side / 2) + (first == (side > 0)) / 4 + second / 4)

    give(dsac, bandit(MIXED, np.random.default_rng(0), pay))
    gradient_steps(dsac, 600)

    pushes, choices = best_actions(dsac)
    assert pushes == pytest.approx([-0.5, 0.5], abs=0.15)
    assert choices == [[0, 1], [1, 1]]


def test_a_new_lesson_overturns_far_larger_rewards_of_the_old_one():
    hyper = SMALL | {"batch_size": 64, "learning_rate": 0.005, "steps_per_update": 40}
    (dsac, _), random = build("dsac", hyper, spec=MIXED), np.random.default_rng(0)
    give(dsac, bandit(MIXED, random, lambda _, __, first, ___: 1000 * first, count=20000))
    gradient_steps(dsac, 20000)
    assert [first for first, _ in best_actions(dsac)[1]] == [1, 1]

    dsac.start_lesson()
    give(dsac, bandit(MIXED, random, lambda _, __, first, ___: 1 - first, count=5000))
    gradient_steps(dsac, 40000)

    assert [first for first, _ in best_actions(dsac)[1]] == [0, 0]
    assert sum(rollout.steps for rollout in unpack(dsac.buffer)) == 5000


def test_with_an_automatic_ratio_it_makes_a_few_updates_at_a_time_within_its_limits():
    dsac, setup = build("dsac", SMALL | {"steps_per_update": "auto"})
    give(dsac, Script().play(range(21), "terminal"))

    assert [gradient_steps(dsac, 20) for _ in range(3)] == [8, 8, 4]  # one for each step at most
    assert dsac.steps_until_update(20) == 1
    assert gradient_steps(dsac, 8000) == 8000 // 8 - 20  # and one for every eight at least
    assert reported(setup)["Policy/Steps Per Update"] == pytest.approx(8)


def test_tiny_and_far_off_observations_are_normalised_alike():
    _, setup = build("dsac", {}, network_settings={})
    values = np.random.default_rng(0).standard_normal((5000, 1))
    (moments,) = setup.normalizer.moments.values()
    first = moments.state

    for scale, offset in [(1e-3, 0), (1e3, 0), (100, 50_000)]:
        moments.load(first)
        moments.update(offset + scale * values)
        assert moments.apply(np.float32([[offset + 2 * scale]])).item() == pytest.approx(2, abs=0.1)


def test_weight_decay_spares_the_encoders_which_may_be_frozen():
    spec = BehaviorSpec((*MIXED.observations, ObservationSpec("things", (2, 3))), MIXED.actions)
    dsac, _ = build("dsac", SMALL, spec=spec)
    attention = dsac.model.actor.body.attention.requires_grad_(False)
    before = attention.query.weight.clone()
    give(dsac, bandit(spec, np.random.default_rng(0), lambda side, *_: side, count=20))

    assert gradient_steps(dsac, 20) == 20
    assert attention.query.weight.equal(before)


def test_the_exported_average_acts_until_training_begins_and_then_the_actor_that_learns():
    dsac, _ = build("dsac", SMALL, spec=MIXED)
    model = dsac.model
    model.average_flat.values.add_(1)  # as after --initialize-from
    assert np.array_equal(model.actor_weights(), model.average_flat.values)

    give(dsac, bandit(MIXED, np.random.default_rng(0), lambda side, *_: side))
    gradient_steps(dsac, 600)

    assert np.array_equal(model.actor_weights(), model.flat.values[model.actor_span])
    assert not np.array_equal(model.actor_weights(), model.average_flat.values)
    assert model.actor_weights().mean() > 0.5


def test_the_newer_half_of_a_replay_that_has_wrapped_gives_three_quarters_of_the_draws():
    dsac, setup = build("dsac", SMALL | {"buffer_size": 1000}, spec=MIXED)
    for age in range(17):
        give(dsac, bandit(MIXED, setup.random, lambda *_, age=age: age, count=100))

    ages = dsac.buffer.rows["reward"][dsac._draw(200).starts]

    middle = np.median(dsac.buffer.rows["reward"][dsac.buffer.steps()])
    assert (ages > middle).mean() == pytest.approx(0.75, abs=0.03)
