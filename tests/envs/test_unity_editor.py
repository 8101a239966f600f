"""Games that the user starts: the Editor, and attached players."""

import contextlib
import logging
import re
import socket
import sys

import grpc
import numpy as np
import pytest

from tests.envs.unity_driver import SEED, Driver
from tests.support import wire
from tests.support.builds import free_port, running_player
from tiltyard.errors import GameError
from tiltyard.settings.parameters import ConstantSampler
from tiltyard.steps import EnvRestart

STEP = wire.request({"A": [wire.record(0, [wire.vector([1])])]}, [wire.brain("A", 1)])


@contextlib.contextmanager
def dial(port, host="127.0.0.1"):
    """A game's end of the line, on a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"{host}:{port}", options) as channel:
        yield channel.unary_unary(wire.METHOD)


def shake_hands(call):
    return wire.read_reply(call(wire.hello())), wire.read_reply(call(wire.header()))


def exchange(run, call, request=STEP):
    answer = call.future(request)
    (message,) = run.play(1)
    return message, wire.read_reply(answer.result(60))


@pytest.fixture
def port():
    return free_port()


def test_stop_and_play_continue_the_run_without_using_up_restarts(tmp_path, port):
    with Driver(tmp_path, editor_port=port, max_lifetime_restarts=0) as run:
        for play, scene in enumerate(["echo", "teams"]):
            run.pool.set_parameters({"play": ConstantSampler(value=play)})
            options = ("--scene", scene, "--quit-after", 2, "--report", run.report_path)
            with running_player(port, *options) as editor:
                run.play_until(lambda: len(run.restarts()) > play)  # noqa: B023
                assert editor.wait(60) == 0

    assert run.events[2::3] == [EnvRestart(0, editor_stopped=True)] * 2
    assert [len(message.steps) for message in run.messages()] == [1, 1, 2, 2]
    assert [line["parameters"] for line in run.report("orders")] == [{"play": 0}, {"play": 1}]


def test_a_paused_editor_never_times_out(tmp_path, port):
    with Driver(tmp_path, editor_port=port, timeout_wait=1) as run, dial(port) as call:
        shake_hands(call)
        exchange(run, call)

        assert run.pool.receive(1.3) == []
        assert exchange(run, call)[1].actions == {"A": [([0], [], [])]}


def test_a_new_editor_replaces_one_that_gave_no_word(tmp_path, port):
    with Driver(tmp_path, editor_port=port) as run, dial(port) as old, dial(port) as new:
        shake_hands(old)
        unanswered = old.future(STEP)
        (stale,) = run.pool.receive(60)

        shake_hands(new)
        run.pool.reply(stale.env_id, {})

        assert wire.read_reply(unanswered.result(60)).status == 400
        assert wire.read_reply(old(STEP, timeout=60)).status == 400
        assert exchange(run, new)[1].actions == {"A": [([0], [], [])]}
        assert run.events[0] == EnvRestart(0, editor_stopped=True)


def test_a_message_above_grpcs_default_limit_is_accepted(tmp_path, port):
    large = wire.request({"A": [wire.record(0, [wire.vector(np.ones(2**21))])]}, [wire.brain("A")])
    with Driver(tmp_path, editor_port=port) as run, dial(port) as call:
        shake_hands(call)
        message, _ = exchange(run, call, large)

    assert message.steps["A", 0].observations[0].sum() == 2**21


@pytest.mark.parametrize(
    ("message", "complaint"),
    [(b"\xff\xff", "not an ML-Agents message"), (wire.hello("9.0.0", "2.0.0"), r"'2\.0\.0'")],
)
def test_an_unusable_game_is_turned_away_and_reported(tmp_path, port, message, complaint):
    with Driver(tmp_path, editor_port=port) as run, dial(port) as call:
        assert wire.read_reply(call(message, timeout=60)).status == 400
        with pytest.raises(GameError, match=complaint):
            run.play(1)


@pytest.mark.parametrize(("attach", "advice"), [(0, "pressed Play"), (1, r"--mlagents-port \d+")])
def test_a_game_that_never_comes_gets_a_checklist(tmp_path, port, attach, advice):
    settings = {"editor_port": port, "base_port": port, "attach": attach, "timeout_wait": 1}
    with Driver(tmp_path, **settings) as run, pytest.raises(GameError, match=advice):
        run.play(1)


def test_a_second_trainer_cannot_share_the_editors_port_until_the_first_closes(tmp_path, port):
    with Driver(tmp_path, editor_port=port), pytest.raises(GameError, match=f"Port {port}"):
        Driver(tmp_path, editor_port=port)

    with Driver(tmp_path, editor_port=port), dial(port) as call:
        assert shake_hands(call)[0].status == 200


def test_an_attached_player_that_falls_silent_can_be_replaced(tmp_path, port, caplog):
    caplog.set_level(logging.INFO)
    with Driver(tmp_path, attach=1, base_port=port, timeout_wait=1) as run:
        port = int(re.search(r"--mlagents-port (\d+)", caplog.text)[1])
        for lost in (1, 2):
            with dial(port) as call:
                assert shake_hands(call)[0].welcome["seed"] == SEED
                exchange(run, call)
                if lost == 2:
                    call(wire.header(400))
            assert run.pool.receive(60) == [EnvRestart(0)]

    assert "Player 0 has sent nothing for 1 s" in caplog.text
    assert "Player 0 quit" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_another_address_is_open_only_when_asked_for(tmp_path, port):
    with Driver(tmp_path, editor_port=port), socket.socket() as probe:
        probe.bind(("127.0.0.2", port))  # would fail if the pool listened there

    with Driver(tmp_path, editor_port=port, listen="127.0.0.2"), dial(port, "127.0.0.2") as call:
        assert shake_hands(call)[1].is_reset


def test_an_address_that_cannot_be_used_is_refused(tmp_path, port):
    with pytest.raises(GameError, match=r"Cannot listen on 'a\.\.b'"):
        Driver(tmp_path, editor_port=port, listen="a..b")
