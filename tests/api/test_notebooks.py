"""Environments as objects, progress, `evaluate` and `predict`."""

import pickle
import subprocess
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tiltyard
from tests.evaluation.models import constant_actor, random_actor, save
from tests.support.gym_envs import HERE, Counter, Everything, Relay
from tests.support.runs import config
from tiltyard.evaluation.spaces import save_spaces, spaces_of_run
from tiltyard.settings.network import MemorySettings, NetworkSettings
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

SHORT = config({"max_steps": 300})
PUSH = BehaviorSpec((ObservationSpec("observation", (3,)),), ActionSpec(continuous=1))


@pytest.fixture
def place(tmp_path):
    return {"results_dir": tmp_path, "run_id": "run", "seed": 1, "num_envs": 2, "num_collectors": 1}


def run_of(folder, env_path, actor):
    (folder / "configuration.yaml").write_text(f"env_settings:\n  env_path: {env_path}")
    return save(folder / "Agent.onnx", actor)


def test_an_environment_is_trained_in_copies_and_evaluated(place):
    env = Counter(length=3)

    result = tiltyard.train(SHORT, env=env, **place)
    (score,) = tiltyard.evaluate(result, env, episodes=4).values()

    assert result.mean_rewards == {"Counter": 1 + 2 + 3}
    assert (score.mean_return, score.return_interval, score.mean_length) == (6, (6, 6), 3)
    assert (score.episodes, score.mean_group_return) == (4, None)
    assert not env._state.any()


def test_a_local_function_and_its_arguments_reach_another_process(place):
    class Local(Counter):
        pass

    threaded = config({"max_steps": 300, "threaded": True})

    result = tiltyard.train(threaded, env=lambda n: Local(n), env_args={"n": 4}, **place)

    assert result.mean_rewards == {"Local": 1 + 2 + 3 + 4}


@pytest.mark.slow
def test_a_script_that_other_processes_would_run_again_is_told_of_the_guard(tmp_path):
    call = "train(env='scene:ball', trainer='appo', max_lifetime_restarts=0)"
    (tmp_path / "script.py").write_text(f"from tiltyard import train; {call}")

    ended = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)

    assert ended.returncode == 1
    assert b'under `if __name__ == "__main__":`' in ended.stderr


def test_a_run_resumes_only_if_its_object_is_given_again(place):
    first = tiltyard.train(SHORT, env=Counter, **place)

    with pytest.raises(tiltyard.TiltyardError, match=r"as an object.*with `env`"):
        tiltyard.train(resume=True, **place)
    second = tiltyard.train(env=Counter, resume=True, max_steps=600, **place)

    assert second.steps["Counter"] >= 600 > first.steps["Counter"]


def test_an_object_outlasts_further_flags_and_a_change_of_game(place):
    settings = tiltyard.load_settings(config(), env=lambda length=2: Counter(length))

    with tiltyard.Trainer(settings, **place) as trainer:
        trainer.learn(50)
        trainer.set_env(env_args={"length": 3})

        assert trainer.learn(900).mean_rewards == {"Counter": 6}


def test_two_lambdas_are_two_games():
    one, other = (tiltyard.load_settings(env=lambda: Counter()).env_settings for _ in range(2))

    assert one.env_path != other.env_path


def test_what_cannot_be_copied_or_sent_is_refused_with_a_cure():
    locked, shared = Counter(), Counter()
    locked.lock = lock = threading.Lock()

    with pytest.raises(tiltyard.TiltyardError, match=r"cannot be copied.*`env` a function"):
        tiltyard.load_settings(env=locked)
    with pytest.raises(tiltyard.TiltyardError, match="cannot be sent to another process"):
        pickle.dumps(tiltyard.load_settings(env=lambda: lock and Counter()))
    with pytest.raises(tiltyard.TiltyardError, match="takes no `env_args`"):
        tiltyard.load_settings(env=shared, env_args={"length": 3})
    with pytest.raises(tiltyard.TiltyardError, match="Give the environment as env="):
        tiltyard.train(shared)


def test_a_function_must_make_a_new_environment_each_time(place):
    env = Counter()

    with pytest.raises(tiltyard.TiltyardError, match="same environment twice"):
        tiltyard.train(SHORT, env=lambda: env, **place)


@pytest.mark.parametrize(
    ("in_notebook", "progress", "shows"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_a_notebook_shows_progress_unasked(
    in_notebook, progress, shows, place, monkeypatch, capsys
):
    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", object())

    steps = tiltyard.train(SHORT, env=Counter, progress=progress, **place).steps["Counter"]

    last = f"\rCounter [{'#' * 20}] {steps} steps, reward 3.000"
    assert (last in capsys.readouterr().out) == shows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"episodes": 0}, "above 0"), ({"sed": 1}, "Did you mean seed"), ({"force": 1}, "It takes")],
)
def test_evaluate_refuses_wrong_arguments(arguments, message):
    with pytest.raises(tiltyard.TiltyardError, match=message):
        tiltyard.evaluate("model.onnx", Counter, **arguments)


def test_predict_plays_every_kind_of_space_from_the_run_alone(place):
    make = partial(Everything, side=4)
    policy = tiltyard.load_policy(tiltyard.train(SHORT, env=make, **place), seed=0)
    env, vector = make(), gymnasium.vector.SyncVectorEnv([make] * 3)

    observation, info = env.reset(seed=0)
    for _ in range(20):  # it asserts that each action is in its space and its mask
        observation, *_, info = env.step(policy.predict(observation, info["action_mask"]))

    assert policy.predict(vector.reset(seed=0)[0]) in vector.action_space


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([3, np.inf])),
        spaces.Box(-np.inf, 7, (2, 1), np.int32),
        spaces.Box(0, 1, (), np.float64),
        spaces.Box(0, 1, (2,), np.bool_),
        spaces.Tuple([spaces.Box(0, 255, (20, 24, 3), np.uint8), spaces.Discrete(3, start=5)]),
        spaces.Dict([("z", spaces.MultiDiscrete([[2, 3]])), ("a", spaces.MultiBinary((2, 2)))]),
    ],
)
def test_saved_spaces_come_back_as_they_were(space, tmp_path):
    env = Counter()
    env.observation_space = space
    settings = tiltyard.load_settings(env=env).env_settings
    (tmp_path / "run_logs").mkdir()
    (tmp_path / "configuration.yaml").write_text(f"env_settings:\n  env_path: {settings.env_path}")

    save_spaces(tmp_path, settings)

    assert repr(spaces_of_run(tmp_path)["Counter"]) == repr((space, env.action_space))


def test_predict_scales_to_the_bounds_of_the_runs_environment(tmp_path):
    model = run_of(tmp_path, "gym:Pendulum-v1", constant_actor(PUSH, [1.5]))
    policy = tiltyard.load_policy(model, deterministic=True)

    assert policy.act(np.zeros((1, 3)))[0].continuous.tolist() == [[0.5]]
    assert policy.predict(np.zeros(3)).tolist() == [1.0]  # the bounds are -2 and 2
    with pytest.raises(tiltyard.TiltyardError, match="first of several values"):
        policy.predict(gymnasium.make("Pendulum-v1").reset())


def test_predict_asks_for_the_environment_rather_than_import_it(tmp_path):
    model = run_of(tmp_path, HERE + "Counter", constant_actor(PUSH, [1.5]))

    with pytest.raises(tiltyard.TiltyardError, match=r"load_policy\(path, env=env\)"):
        tiltyard.load_policy(model).predict(np.zeros(3))
    with pytest.raises(tiltyard.TiltyardError, match="does not fit"):
        tiltyard.load_policy(model, env=Relay())
    for env in ("gym:Pendulum-v1", gymnasium.make("Pendulum-v1")):
        assert tiltyard.load_policy(model, env=env, deterministic=True).predict([0, 0, 0]) == 1


@pytest.mark.parametrize("scene", ["ball", "grid"])
@pytest.mark.parametrize("wrapper", ["gymnasium_env", "gymnasium_vector_env"])
def test_predict_plays_a_scene_through_our_own_wrappers(scene, wrapper, tmp_path):
    with tiltyard.Environment(f"scene:{scene}") as game:
        game.reset()
        (spec,) = game.specs.values()
    model = run_of(tmp_path, f"scene:{scene}", random_actor(spec, NetworkSettings(), False))
    env = getattr(tiltyard, wrapper)(f"scene:{scene}")

    observation, info = env.reset(seed=0)
    action = tiltyard.load_policy(model).predict(observation, info.get("action_mask"))
    env.close()

    assert action in env.action_space


def test_predict_remembers_until_it_is_reset(tmp_path):
    network = NetworkSettings(memory=MemorySettings(memory_size=8))
    model = run_of(tmp_path, "gym:Pendulum-v1", random_actor(PUSH, network, True))
    policy, seen = tiltyard.load_policy(model, deterministic=True), np.ones((2, 3))

    first, second = policy.predict(seen), policy.predict(seen)
    policy.reset([True, False])
    third = policy.predict(seen)
    policy.reset()

    assert first[0] != second[0]
    assert (third == first).tolist() == [[True], [False]]
    assert (policy.predict(seen) == first).all()
