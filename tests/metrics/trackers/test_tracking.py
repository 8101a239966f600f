import csv
import logging
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.metrics.trackers.stores import REWARD, stored_runs
from tests.support.builds import wait_until
from tests.support.confined import confined
from tiltyard.checkpoints import layout
from tiltyard.errors import SettingsError
from tiltyard.metrics import tags
from tiltyard.metrics.reporter import Reporter
from tiltyard.metrics.statistics import Statistics
from tiltyard.metrics.timers import Timers
from tiltyard.metrics.trackers import processes
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.load import load_settings

BOTH = ["wandb", "mlflow"]


@pytest.fixture(autouse=True)
def _local_stores(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(processes, "PATIENCE", 200)  # for a busy machine
    monkeypatch.setattr(processes, "LONGEST_WAIT", 200)
    caplog.set_level(logging.INFO, "tiltyard")


def config(max_steps, services=BOTH):
    from tests.support.runs import config

    return config({"max_steps": max_steps}, stats_writers=services)


def curve_in(results):
    with (results.path / "Ball" / layout.STATS).open(newline="") as table:
        points = [(row["Step"], row[tags.CUMULATIVE_REWARD]) for row in csv.DictReader(table)]
    return [(int(step), pytest.approx(float(reward))) for step, reward in points if reward]


@contextmanager
def run_without_a_game(services, step=0, should_stop=lambda: False, name="run"):
    """Yields a function that makes a summary. From a step above 0, it is a resume."""
    flags = {"results_dir": ".", "run_id": name, "resume": step > 0}
    source = {"default_settings": {}, "stats_writers": services}
    senders = processes.Senders(load_settings(source, flags))
    Path(name, layout.LOGS).mkdir(parents=True, exist_ok=True)
    Path(name, layout.CONFIGURATION).write_text("debug: false")

    def summarize(step, values):
        statistics = Statistics()
        for tag, value in values.items():
            statistics.add(tag, value)
        reporter.summarize("Ball", step, statistics, training=True)

    with Reporter(Timers()) as reporter:
        reporter.start_behavior("Ball", Path(name, "Ball"), BehaviorSettings(), step, step > 0)
        senders.start()
        try:
            yield summarize
        finally:
            senders.close(should_stop)


@contextmanager
def broken_server(monkeypatch, hangs):
    with socket.socket() as server, monkeypatch.context() as patch:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
            server.settimeout(120)
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        patch.setenv("MLFLOW_TRACKING_URI", address)
        patch.setenv("WANDB_BASE_URL", address)
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


def senders_left():
    """Of the whole machine, which is the test's own."""
    commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    return [each for each in commands if "trackers.sender" in each or "wandb-core" in each]


@pytest.mark.parametrize("service", ["wandb", pytest.param("mlflow", marks=pytest.mark.slow)])
@confined
def test_a_run_and_its_resume_are_one_run_with_config_curve_and_model(
    results, tmp_path, caplog, service
):
    results.train(config(1000, [service]))
    results.train(config(2000, [service]), resume=True)

    assert not {"wandb", "mlflow"} & sys.modules.keys()
    assert "did not get" not in caplog.text
    (run,) = stored_runs(service)
    assert [step for step, _ in run.curve] == [500, 1000, 1500, 2000]
    assert run.curve == curve_in(results)
    assert run.max_steps == 2000
    assert {"Ball.onnx", "configuration.yaml"} <= run.files
    assert run.has_failed is False
    if service == "wandb":  # its server drops a row whose number it has passed
        assert [row["_step"] for row in run.rows] == [0, 1, 2, 3]


@pytest.mark.slow
@confined
def test_force_makes_a_new_run_even_if_it_is_tracked_only_from_a_resume(results, tmp_path):
    results.train(config(500))
    results.train(config(1000), force=True)
    results.train(config(1000, services=[]), force=True)
    results.train(config(1500), resume=True)

    for service in BOTH:
        runs = stored_runs(service)
        assert [len(run.curve) for run in runs] == [1, 2, 3]
        assert runs[-1].curve == curve_in(results)


@pytest.mark.slow
@pytest.mark.parametrize("with_senders", [False, True])
@confined
def test_a_killed_run_is_continued(results, tmp_path, monkeypatch, with_senders):
    monkeypatch.setattr("tests.support.runs.ROOT", tmp_path)  # the command's current folder
    source = config(10**9)
    source["default_settings"] = source["default_settings"] | {"checkpoint_interval": 1000}
    with results.command(source, "--env", "scene:ball") as process:
        results.wait_for("Sending this run", times=2)
        wait_until(lambda: '"rows":0' not in read_link(results, "mlflow"), 120)
        if not with_senders:  # leaving the block kills all that are still its children
            process.kill()
            process.wait()
    results.train(config(results.checkpoint().step + 4000), resume=True)

    for service in BOTH:
        (run,) = stored_runs(service)
        latest = dict(run.curve)  # steps beyond the checkpoint were played twice
        assert [(step, latest[step]) for step, _ in curve_in(results)] == curve_in(results)
        assert run.has_failed is False


def read_link(results, service):
    return (results.path / layout.TRACKERS / f"{service}.json").read_text()


@pytest.mark.parametrize("service", ["wandb", pytest.param("mlflow", marks=pytest.mark.slow)])
@confined
def test_a_service_that_hangs_is_left_behind_and_a_resume_sends_the_rest(
    tmp_path, monkeypatch, caplog, service
):
    with broken_server(monkeypatch, hangs=True) as server, monkeypatch.context() as patch:
        patch.setattr(processes, "PATIENCE", 0.2)
        with run_without_a_game([service]) as summarize:
            call, _ = server.accept()
            summarize(10, {tags.CUMULATIVE_REWARD: 1})
        call.close()

    assert f"{service} did not get all of this run" in caplog.text
    wait_until(lambda: not senders_left())
    with run_without_a_game([service], step=10) as summarize:
        summarize(20, {tags.CUMULATIVE_REWARD: 2})
    assert [run.curve for run in stored_runs(service)] == [[(10, 1), (20, 2)]]


@pytest.mark.slow
@pytest.mark.parametrize("service", BOTH)
@confined
def test_a_service_that_refuses_is_told_of_once(tmp_path, monkeypatch, caplog, service):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    with broken_server(monkeypatch, hangs=False), run_without_a_game([service]) as summarize:
        wait_until(lambda: f"Cannot send to {service}" in caplog.text, 200)
        summarize(10, {tags.CUMULATIVE_REWARD: 1})

    assert caplog.text.count("Cannot send") == 1
    assert "--resume sends the rest" in caplog.text


@pytest.mark.slow
@confined
def test_ctrl_c_ends_the_wait_for_a_service(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(processes, "PATIENCE", float("inf"))
    monkeypatch.setattr(processes, "LONGEST_WAIT", float("inf"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "10000")

    with (
        broken_server(monkeypatch, hangs=True),
        run_without_a_game(["mlflow"], should_stop=lambda: "Waiting for mlflow" in caplog.text),
    ):
        pass

    assert not senders_left()


@pytest.mark.slow
@confined
def test_no_name_or_value_from_a_game_keeps_the_rest_from_arriving(tmp_path):
    names = ["Hits (%)", "../up", "a//b/", "dot./x.", "x" * 300, "敵/数", "a:b*", ""]
    values = dict.fromkeys(names, 1) | {"NaN": float("nan"), "Far": float("inf")}
    with run_without_a_game(BOTH) as summarize:
        summarize(10, values | {tags.CUMULATIVE_REWARD: 3})

    (in_mlflow,), (in_wandb,) = stored_runs("mlflow"), stored_runs("wandb")
    assert in_mlflow.curve == in_wandb.curve == [(10, 3)]
    assert len(in_mlflow.metrics) == len(values) + 1
    assert {"Ball/Hits ___", "Ball/敵/数"} <= in_mlflow.metrics.keys()
    assert in_wandb.rows[0]["Ball/Hits (%)"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("link", ['{"id": "absent", "last_steps": {}, "rows": 1}', "{"])
@confined
def test_a_resume_that_cannot_find_its_run_sends_all_to_a_new_one(tmp_path, link):
    with run_without_a_game(["mlflow"]) as summarize:
        summarize(10, {tags.CUMULATIVE_REWARD: 1})
    Path("run", layout.TRACKERS, "mlflow.json").write_text(link)
    with run_without_a_game(["mlflow"], step=10) as summarize:
        summarize(20, {tags.CUMULATIVE_REWARD: 2})

    assert [run.curve for run in stored_runs("mlflow")] == [[(10, 1)], [(10, 1), (20, 2)]]


@pytest.mark.slow
@confined
def test_runs_that_start_together_share_a_new_local_store(tmp_path):
    with (
        run_without_a_game(["mlflow"], name="one") as one,
        run_without_a_game(["mlflow"], name="two") as two,
    ):
        one(10, {tags.CUMULATIVE_REWARD: 1})
        two(10, {tags.CUMULATIVE_REWARD: 2})

    assert sorted(run.curve for run in stored_runs("mlflow")) == [[(10, 1)], [(10, 2)]]


@confined
def test_a_scripts_own_wandb_run_syncs_our_event_files(tmp_path):
    import wandb

    with wandb.init(sync_tensorboard=True):
        for step in (0, 10):  # as after Trainer.set_env
            with run_without_a_game([], step) as summarize:
                summarize(step + 10, {tags.CUMULATIVE_REWARD: step})

    (run,) = stored_runs("wandb")
    points = [(row["global_step"], row[REWARD]) for row in run.rows if REWARD in row]
    assert points == [(10, 0), (20, 10)]


def test_an_event_file_names_no_machine_otherwise():
    with run_without_a_game([]):
        (path,) = layout.event_files(Path("run/Ball"))

    assert path.stem.removeprefix(layout.EVENTS).replace(".", "").isdecimal()


def test_a_missing_library_is_told_before_anything_starts(results, tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()  # as the library leaves behind
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    with pytest.raises(SettingsError, match=r"\A--track wandb needs .* pip install wandb\Z"):
        results.train(config(500, ["wandb"]))
    assert not results.path.exists()


def test_inference_is_not_sent(monkeypatch):
    Path("run", layout.LOGS).mkdir(parents=True)
    monkeypatch.setattr(subprocess, "Popen", None)  # nothing may start outside a confined test
    source = {"default_settings": {}, "stats_writers": BOTH}
    flags = {"results_dir": ".", "run_id": "run", "resume": True, "inference": True}

    processes.Senders(load_settings(source, flags)).start()

    assert not Path("run", layout.TRACKERS).exists()
