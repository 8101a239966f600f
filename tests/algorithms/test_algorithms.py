import numpy as np
import pytest
import torch

from tests.support.experience import Script
from tests.support.learning import build, give, gradient_steps
from tiltyard.algorithms.algorithm import compute_values, value_estimator
from tiltyard.algorithms.ppo import PPO
from tiltyard.fused.ppo import FusedPPO
from tiltyard.networks.layers import Inputs
from tiltyard.specs import Sequences

MEMORY = {"sequence_length": 2, "memory_size": 16}


def values(algorithm, *marks):
    lengths = np.array([len(marks)])
    sequences = Sequences([np.float32(marks)[:, None]], None, lengths)
    return PPO.values(algorithm, sequences)[0][:, 0]


def test_ppo_waits_for_more_than_a_buffer_and_drops_the_last_part_of_a_batch():
    ppo, setup = build("ppo", {"batch_size": 4, "buffer_size": 10, "num_epoch": 3}, max_steps=100)
    script = Script()
    give(ppo, script.play(range(11), "terminal"))
    assert ppo.steps_until_update(10) == 1

    give(ppo, script.play([1, 2], "terminal"))

    assert ppo.steps_until_update(11) == 0
    assert gradient_steps(ppo, 50) == 3 * 2
    assert ppo.steps_until_update(50) == 11
    reported = {tag: tally.mean for tag, tally in setup.statistics.drain().items()}
    assert reported["Policy/Learning Rate"] == pytest.approx(1.5e-4)
    assert reported["Policy/Epsilon"] == pytest.approx(0.15)


@pytest.mark.parametrize("shared_critic", [False, True])
@pytest.mark.parametrize(("ending", "expected"), [("terminal", 0.2), ("interrupted", 0.4)])
def test_ppo_bootstraps_only_an_interrupted_episode(ending, expected, shared_critic):
    hyper = {"batch_size": 4, "buffer_size": 4, "learning_rate": 0.01, "beta": 0}
    signals = {"extrinsic": {"gamma": 0.5, "strength": 2}}
    ppo, _ = build("ppo", {**hyper, "shared_critic": shared_critic}, reward_signals=signals)
    script = Script()
    for step in range(0, 500_000, 2500):
        for _ in range(5):
            give(ppo, script.play([1, 1], ending))
        gradient_steps(ppo, step)

    assert values(ppo, 1) == pytest.approx([expected], abs=0.03)


def test_each_agents_critic_goes_on_from_its_own_memory():
    ppo, setup = build("ppo", {"batch_size": 4}, memory=MEMORY)
    script = Script(horizon=3, network=setup.settings.network_settings)
    for turn in range(7):
        script.send({0: 1 + turn, 1: -1 - turn})
    rollout = script.recorder.take()
    ppo.buffer.make_room(len(rollout.rows))

    starts = ppo.buffer.add(rollout)

    found = {}
    for rows, estimates in compute_values(
        ppo.buffer,
        starts,
        value_estimator(ppo.values, ppo.buffer, setup.normalizer),
        1,
    ):
        found |= zip(ppo.buffer.rows["obs_0"][rows, 0].tolist(), estimates[:, 0], strict=True)
    for marks in (range(1, 8), range(-1, -8, -1)):
        np.testing.assert_allclose([found[m] for m in marks], values(ppo, *marks), atol=1e-6)


def test_sac_takes_one_gradient_step_for_each_steps_per_update():
    sac, _ = build("sac", {"batch_size": 4, "buffer_init_steps": 20, "steps_per_update": 2.5})
    give(sac, Script().play(range(11), "terminal"))

    assert sac.steps_until_update(10) == 13
    assert sac.steps_until_update(31) <= 0
    assert gradient_steps(sac, 31) == 4
    assert sac.steps_until_update(31) == 2


def test_sac_gathers_small_updates_once_it_has_made_many_but_not_at_its_end():
    sac, _ = build("sac", {"batch_size": 4, "steps_per_update": 2}, max_steps=3000)
    give(sac, Script().play(range(11), "terminal"))
    assert gradient_steps(sac, 640) == 320
    assert sac.steps_until_update(640) == 2 * 11

    assert gradient_steps(sac, 2800) == 1080
    assert sac.steps_until_update(2800) == 2 * 32
    assert gradient_steps(sac, 2900) == 50
    assert sac.steps_until_update(2900) == 2


def test_a_resumed_sac_owes_no_steps_and_waits_for_a_batch():
    sac, _ = build("sac", {"batch_size": 8}, first_step=1000)
    script = Script()
    give(sac, script.play(range(6), "terminal"))
    assert sac.steps_until_update(1005) == 3

    give(sac, script.play(range(6), "terminal"))

    assert gradient_steps(sac, 1010) == 10


@pytest.mark.parametrize("memory", [None, MEMORY])
def test_sac_bootstraps_an_interruption_from_its_true_next_observation(memory):
    hyper = {"batch_size": 16, "learning_rate": 0.01, "tau": 0, "init_entcoef": 1e-6}
    signals = {"extrinsic": {"gamma": 0.5}}
    sac, setup = build("sac", hyper, memory=memory, reward_signals=signals)
    sac.model.target.head.weight.data *= 5  # it stays as it is, with values far apart
    script = Script(network=setup.settings.network_settings)
    give(sac, script.play([1, 8], "interrupted"))
    give(sac, script.play([-2, 8], "terminal"))

    gradient_steps(sac, 250)

    with torch.no_grad():
        path = Inputs([torch.tensor([[1.0], [8.0]])], None, np.array([2]))
        at_start, at_end = sac.model.target(path)[0][:, 0].tolist()
        q, _ = sac.model.q1(Inputs([torch.tensor([[1.0], [-2.0]])]), torch.zeros(2, 1))
    assert abs(at_end - at_start) > 0.3
    assert q[:, 0].tolist() == pytest.approx([0.8 + 0.5 * at_end, 0.8], abs=0.05)


@pytest.mark.parametrize("memory", [None, MEMORY])
def test_appo_discounts_only_actions_that_have_become_less_likely(memory):
    appo, setup = build("appo", {"batch_size": 2}, memory=memory)
    rollout = Script(network=setup.settings.network_settings).play([0, 0, 0], "terminal")
    fresh = -0.5 * np.log(2 * np.pi)  # of the action 0, under a new policy at the origin
    rollout.rows["log_prob"][:2, 0] = fresh + np.log([4, 0.5])
    give(appo, rollout)

    assert gradient_steps(appo, 0) == 3

    assert setup.statistics.drain()["Policy/Importance Weight"].mean == pytest.approx(1.25 / 2)


def test_the_critic_reads_each_row_of_a_long_episode_once(monkeypatch):
    ppo, setup = build("ppo", {"batch_size": 4}, memory=MEMORY)
    script = Script(horizon=2, network=setup.settings.network_settings)
    script.play([0])
    for _ in range(20):
        give(ppo, script.play([1, 2]))
    real, read = FusedPPO.values, []

    def counting(backend, sequences):
        read.append(len(sequences.observations[0]))
        return real(backend, sequences)

    monkeypatch.setattr(FusedPPO, "values", counting)

    gradient_steps(ppo, 0)

    assert sum(read) == 41
