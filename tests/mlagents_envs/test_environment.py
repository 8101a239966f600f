import pickle
import socket
import subprocess
import sys
import uuid

import numpy as np
import pytest

from tests.support.builds import free_port, is_running, running_player, wait_until
from tests.support.scripted import picture
from tiltyard.mlagents_envs import exception
from tiltyard.mlagents_envs.base_env import ActionSpec, DimensionProperty
from tiltyard.mlagents_envs.environment import ActionTuple, UnityEnvironment
from tiltyard.mlagents_envs.side_channel.engine_configuration_channel import (
    EngineConfig,
    EngineConfigurationChannel,
)
from tiltyard.mlagents_envs.side_channel.environment_parameters_channel import (
    EnvironmentParametersChannel,
)
from tiltyard.mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from tiltyard.mlagents_envs.side_channel.stats_side_channel import (
    StatsAggregationMethod,
    StatsSideChannel,
)

ECHO = "Echo?team=0"


def test_actions_reach_their_agents_and_endings_come_apart(games):
    env = games.open()
    specs = env.behavior_specs
    assert not specs
    env.step()  # the first is a reset
    assert specs[ECHO].action_spec == ActionSpec(1, ())

    for _ in range(4):
        env.set_actions(ECHO, ActionTuple(np.array([[0.25], [0.5], [-1]])))
        env.step()
    assert env.get_steps(ECHO)[0].reward.tolist() == [0.25, 0.5, -1]
    env.set_action_for_agent(ECHO, 1, ActionTuple(np.array([[0.75]])))
    env.step()

    decisions, endings = env.get_steps(ECHO)
    assert endings.reward.tolist() == [0, 0.75, 0]
    assert (endings[1].interrupted, endings[1].obs[0].tolist()) == (True, [1, 5])
    assert list(decisions) == [0, 1, 2]
    assert decisions.action_mask is None
    assert (decisions.agent_id.dtype, decisions.reward.dtype) == (np.int32, np.float32)
    decisions.obs[0] -= 1  # scripts normalise in place
    assert decisions[2].obs[0].tolist() == [1, -1]


def test_masks_mark_what_is_forbidden_and_wrong_actions_lose_nothing(games):
    env, name = games.open("--scene teams"), "Team?team=1"
    with pytest.raises(exception.UnityActionException, match="Call reset"):
        env.get_steps(name)
    env.reset()
    assert list(env.behavior_specs) == ["Team?team=0", name]
    masks = env.get_steps(name)[0].action_mask
    assert [mask.tolist() for mask in masks] == [[[True, False, False]] * 2, [[False, False]] * 2]

    good = ActionTuple(np.array([[0.5], [0]]), np.array([[2, 1], [1, 0]]))
    for behavior, action, complaint in [
        ("Team", good, r"no behaviour 'Team'. It has \['Team\?team=0'"),
        (name, ActionTuple(good.continuous), r"discrete .* shape \(2, 0\).* \(2, 2\)"),
        (name, good.continuous, "Give an ActionTuple"),
    ]:
        with pytest.raises(exception.UnityActionException, match=complaint):
            env.set_actions(behavior, action)
    with pytest.raises(IndexError, match="Agent 0"):
        env.set_action_for_agent(name, 0, ActionTuple(np.ones((1, 1)), np.ones((1, 2))))
    for behavior in env.behavior_specs:
        env.set_actions(behavior, good)
    env.step()

    decisions, _ = env.get_steps(name)
    assert (decisions.reward.tolist(), decisions.group_id) == ([3.5, 1], [2, 2])
    assert decisions[3].group_reward == 4.5


def test_a_discrete_action_outside_its_branch_reaches_the_game(games):
    env = games.open("--scene solo")
    env.reset()

    env.set_actions("Solo?team=0", ActionTuple(np.zeros((1, 1)), np.array([[1, -2]])))
    env.step()

    assert env.get_steps("Solo?team=0")[0].reward.tolist() == [-1]


@pytest.mark.parametrize(
    ("player", "shape", "axes"),
    [
        ("--package 4.0.3", (3, 20, 24), (0, 1, 2)),
        ("--package 2.0.1", (20, 24, 3), (1, 2, 0)),
        ("--package 3.0.0 --raw-visual", (3, 20, 24), (1, 2, 0)),
    ],
)
def test_images_are_floats_in_the_shape_and_order_that_the_game_gives(games, player, shape, axes):
    env = games.open(f"--scene images {player}")
    env.reset()

    sensor = env.behavior_specs["Images?team=0"].observation_specs[0]
    decisions, endings = env.get_steps("Images?team=0")

    assert (sensor.name, sensor.shape, endings.obs[0].shape) == ("camera", shape, (0, *shape))
    assert sensor.dimension_property[shape.index(3)] is DimensionProperty.NONE
    assert decisions.obs[0].dtype == np.float32
    assert decisions.obs[0][1] == pytest.approx(picture(0).transpose(axes).reshape(shape) / 255)


def test_the_game_gets_its_arguments_and_only_the_scripts_settings_before_it_starts(
    games, tmp_path
):
    engine, raw, stats = (
        EngineConfigurationChannel(),
        RawBytesChannel(uuid.uuid4()),
        StatsSideChannel(),
    )
    port = free_port()
    env = games.open(
        worker_id=2,
        base_port=port - 2,
        seed=5,
        num_areas=3,
        no_graphics_monitor=True,
        log_folder=tmp_path,
        side_channels=[engine, raw, stats],
    )
    (welcome,) = wait_until(lambda: games.report("welcome"))
    assert (welcome["port"], welcome["seed"], welcome["num_areas"]) == (port, 5, 3)
    assert "-nographics" in games.report("start")[0]["arguments"]
    assert (tmp_path / "Player-2.log").exists()

    engine.set_configuration(EngineConfig(None, None, None, 3, None, None))
    raw.send_raw_data(b"arena")
    env.reset()

    (orders,) = games.report("orders")
    assert (orders["reset"], orders["engine"]) == (True, {"time_scale": [3]})
    assert raw.get_and_clear_received_messages() == [b"arena"]
    statistics = stats.get_and_reset_stats()
    assert statistics["Player/Step"] == [(0, StatsAggregationMethod.MOST_RECENT)]
    assert statistics["Absent"] == []

    env.close()
    assert not is_running(welcome["pid"])
    for call in (env.step, env.reset, env.close):
        with pytest.raises(exception.UnityEnvironmentException):
            call()


@pytest.mark.parametrize(
    ("fault", "error", "complaint"),
    [
        ("crash", exception.UnityEnvironmentException, "exited with status 7"),
        ("quit", exception.UnityCommunicatorStoppedException, "has quit"),
    ],
)
def test_a_lost_game_raises_its_own_error_and_is_not_restarted(games, fault, error, complaint):
    env = games.open(f"--{fault}-after 1")
    env.reset()

    with pytest.raises(error, match=complaint):
        env.step()
    with pytest.raises(exception.UnityEnvironmentException, match="Make a new"):
        env.reset()

    env.close()
    assert len(games.report("start")) == 1


def test_an_observation_that_is_not_a_number_is_an_error(games):
    with pytest.raises(RuntimeError, match="NaN values in the observations of sensor 'vector'"):
        games.open("--nan-after 0").reset()


def test_a_game_that_cannot_start_is_reported_at_once_in_the_words_of_the_arguments(games):
    with pytest.raises(exception.UnityEnvironmentException, match="Give `file_name` the path"):
        UnityEnvironment("Nowhere")
    with pytest.raises(exception.UnityEnvironmentException, match="one Editor"):
        UnityEnvironment(worker_id=1)
    with pytest.raises(exception.UnityTimeOutException, match="raise `timeout_wait`"):
        games.open("--never-connect", timeout_wait=0.5)
    with pytest.raises(exception.UnityTimeOutException, match="Editor did not connect"):
        UnityEnvironment(base_port=free_port(), timeout_wait=0.5)


def test_a_busy_port_is_an_error_that_survives_pickling(games):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(exception.UnityWorkerInUseException):
            UnityEnvironment(base_port=port)
        with pytest.raises(exception.UnityWorkerInUseException) as caught:
            games.open(base_port=port - 4, worker_id=4)

    assert str(pickle.loads(pickle.dumps(caught.value))).startswith("The port of worker 4 is")


def test_the_editor_is_waited_for_and_its_stop_ends_the_script():
    port = free_port()
    with running_player(port, "--wait-for-trainer", "--quit-after", 1):
        env = UnityEnvironment(base_port=port)
        env.reset()
        assert len(env.get_steps(ECHO)[0]) == 3
        with pytest.raises(exception.UnityCommunicatorStoppedException):
            env.step()


def test_a_scene_takes_the_parameters_that_are_set_before_the_first_reset():
    parameters = EnvironmentParametersChannel()
    env = UnityEnvironment("scene:hallway", side_channels=[parameters])
    parameters.set_float_parameter("length", 4)  # which the agents observe last, in sixteenths
    env.reset()
    env.step()

    assert env.get_steps("Hallway?team=0")[0].obs[0][0, -1] == 4 / 16


def test_no_module_imports_torch():
    script = """
import importlib, pkgutil, sys
from tiltyard import mlagents_envs
for module in pkgutil.walk_packages(mlagents_envs.__path__, "tiltyard.mlagents_envs."):
    importlib.import_module(module.name)
assert "tiltyard.mlagents_envs.envs.unity_aec_env" in sys.modules
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
