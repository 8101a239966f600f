"""Runs that start from a checkpoint of mlagents-learn, or from one with other reward signals."""

import numpy as np
import pytest
import torch

from tests.support import ml_agents
from tests.support.demos import Episode, write_demo
from tests.support.ml_agents import STEP, ball_modules, write_run
from tests.support.runs import SAC, config
from tiltyard.errors import CheckpointError
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

# These stop before any update, so their last checkpoint shows what they had loaded.
RESUMED, BRIEF = {"max_steps": STEP - 1}, {"max_steps": 10}
ENCODER = {"network_settings": {"hidden_units": 16, "normalize": True}}
FIRST_LAYER = "_body_endoder.seq_layers.0.weight"


def signals(**learned):
    return {"reward_signals": {"extrinsic": {}, **learned}}


@pytest.mark.parametrize(
    ("trainer", "change", "places"),
    [
        ("ppo", {}, {"critic.body.layers.0": "Optimizer:critic/network_body." + FIRST_LAYER}),
        (
            "shared",
            {"hyperparameters": {"shared_critic": True}},
            {"critic.head": "Policy/value_heads.value_heads.extrinsic.weight"},
        ),
        (
            "sac",
            SAC,
            {
                "q2.body.layers.0": "Optimizer:q_network/q2_network.network_body." + FIRST_LAYER,
                "critic.body.layers.0": "Optimizer:value_network/network_body." + FIRST_LAYER,
            },
        ),
        (
            "poca",
            {"trainer_type": "poca"},
            {"critic.key": "Optimizer:critic/network_body.self_attn.fc_k.weight"},
        ),
    ],
)
def test_a_run_of_ml_agents_resumes_with_its_networks_and_adam(results, trainer, change, places):
    modules = ball_modules(trainer)
    write_run(results.path, modules)

    results.train(config(change, RESUMED), resume=True)

    checkpoint = results.checkpoint()
    weights, optimizer = checkpoint.state["weights"], checkpoint.state["optimizer"]
    assert not checkpoint.is_from_ml_agents
    assert (checkpoint.step, optimizer["steps"]) == (STEP, 40)
    assert checkpoint.state["normalizer"][0][0] == STEP
    for ours, place in {
        "actor.body.layers.0": "Policy/network_body." + FIRST_LAYER,
        **places,
    }.items():
        module, name = place.split("/")
        assert weights[f"{ours}.weight"].equal(modules[module][name])
        assert optimizer[f"mean.{ours}.weight"].equal(modules[module][name] / 10)


def test_its_reward_models_and_their_value_heads_come_along(results, tmp_path, caplog):
    spec = BehaviorSpec((ObservationSpec("", (8,)),), ActionSpec(2))
    episode = Episode([[np.ones(8, np.float32)]] * 4, np.zeros((3, 2)))
    demo = write_demo(tmp_path / "expert.demo", spec, [episode])
    gail = {"demo_path": str(demo), "use_vail": True, "use_actions": True, **ENCODER}
    modules = ball_modules(signals=("gail", "rnd", "extrinsic", "curiosity"))
    modules |= ml_agents.reward_modules() | ml_agents.gail_module()
    write_run(results.path, modules)

    results.train(config(signals(curiosity=ENCODER, rnd=ENCODER, gail=gail), RESUMED), resume=True)

    checkpoint = results.checkpoint()
    weights = checkpoint.state["weights"]
    for signal, row in zip(checkpoint.signals, weights["critic.head.weight"], strict=True):
        assert row.equal(modules["Optimizer:critic"][f"value_heads.value_heads.{signal}.weight"][0])
    for ours, module, theirs in (
        ("rnd.target.layers.0.weight", "RND-target", f"_encoder.{FIRST_LAYER}"),
        ("curiosity.inverse_head.bias", "Curiosity", "continuous_action_prediction.bias"),
        ("gail.beta", "GAIL", "_beta"),
    ):
        assert weights[f"rewards.{ours}"].equal(modules[f"Module:{module}"][theirs])
    assert weights["rewards.gail.normalizer.0"][0] == STEP
    assert "Starting fresh in 'Ball': the optimiser of curiosity, gail, rnd." in caplog.text


def test_moments_that_do_not_fit_are_left_out_with_a_notice(results, caplog):
    modules = ball_modules()
    modules["Optimizer:value_optimizer"]["param_groups"][0]["params"].pop()
    write_run(results.path, modules)

    results.train(config(RESUMED), resume=True)

    assert results.checkpoint().state["optimizer"]["steps"] == 0
    assert "Starting fresh in 'Ball': the optimiser." in caplog.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"network_settings": {"num_layers": 3}},
            r"num_layers was 2 and is now 3 \(actor.body.layers.2.weight was absent",
        ),
        ({"network_settings": {"normalize": False}}, "normalize was True and is now False"),
        ({"network_settings": {"activation": "relu"}}, "activation was swish"),
        (signals(rnd={}), r"reward_signals.rnd.network_settings changed \(rewards.rnd"),
        (SAC, "trainer_type was ppo and is now sac"),
    ],
)
def test_a_network_of_ml_agents_that_does_not_fit_is_refused(results, change, words):
    path = write_run(results.path, ball_modules() | ml_agents.reward_modules()) / "Ball"
    before = (path / "checkpoint.pt").read_bytes()

    with pytest.raises(CheckpointError, match=words):
        results.train(config(change), resume=True)
    assert (path / "checkpoint.pt").read_bytes() == before


def test_init_path_names_the_sensors_when_no_setting_is_to_blame(results, tmp_path):
    wider = {"Policy": ml_agents.policy(ml_agents.body([9]))}
    path = ml_agents.write_checkpoint(tmp_path / "wider.pt", wider)

    with pytest.raises(CheckpointError, match=r"sensors changed .*\[16, 9\] and is now \[16, 8\]"):
        results.train(config({"init_path": str(path)}))


def test_poca_can_start_from_the_actor_of_ppo_but_not_resume_it(results, tmp_path, caplog):
    modules = ball_modules()
    write_run(tmp_path / "old", modules)
    source = config({"trainer_type": "poca"}, BRIEF)

    results.train(source, initialize_from="old")

    layer = results.checkpoint().state["weights"]["actor.body.layers.0.weight"]
    assert layer.equal(modules["Policy"][f"network_body.{FIRST_LAYER}"])
    assert results.checkpoint().step < STEP
    assert "the critic, since trainer_type was ppo" in caplog.text
    with pytest.raises(CheckpointError, match="--initialize-from allows that"):
        results.train(source, run_id="old", resume=True)


def test_value_heads_follow_their_signals_when_those_change(results, caplog):
    results.train(config(SAC, signals(rnd={}), {"max_steps": 300}), "scene:push")
    before = results.checkpoint("Push").state

    results.train(config(SAC, signals(curiosity={}, rnd={}), BRIEF), "scene:push", resume=True)

    after = results.checkpoint("Push").state
    for part, name in (("weights", "q1.head.weight"), ("optimizer", "mean.critic.head.bias")):
        extrinsic, _, rnd = after[part][name].chunk(3)
        assert torch.cat([extrinsic, rnd]).equal(before[part][name])
    assert "the value estimate of curiosity; the curiosity model." in caplog.text

    results.train(config(SAC, BRIEF), "scene:push", resume=True)
    assert "no longer uses the reward signal curiosity, rnd" in caplog.text
