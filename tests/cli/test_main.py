import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tiltyard import __version__
from tiltyard.cli.main import main


@pytest.fixture(autouse=True)
def _restore_logging():
    loggers = [logging.getLogger(), logging.getLogger("tiltyard")]
    before = [(list(each.handlers), each.level, each.propagate) for each in loggers]
    yield
    for logger, (handlers, level, propagate) in zip(loggers, before, strict=True):
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(text):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return "config.yaml"

    return config


@pytest.fixture
def training(monkeypatch):
    """Takes the place of the training run, to see what it gets and to make it fail."""
    module = SimpleNamespace(received=[], failure=None)

    def run_training(settings, log):
        module.received.append(settings)
        if module.failure:
            raise module.failure
        return []

    module.run_training = run_training
    monkeypatch.setitem(sys.modules, "tiltyard.launch.run", module)
    return module


def test_check_prints_only_json_on_stdout_and_warns_on_stderr(config, capsys):
    path = config("""
        behaviors:
          Ball: {init_path: old/a.pt, behavioral_cloning: {demo_path: gone.demo}, framework: x}
    """)

    assert main(["check", path, "--json", "--env=NoBuild", "--max-steps=1e5"]) == 0

    out, err = capsys.readouterr()
    assert json.loads(out)["behaviors"]["Ball"]["max_steps"] == 100_000
    for warned in ("would refuse", "a.pt", "gone.demo", "NoBuild", "framework"):
        assert warned in err


def test_check_finds_a_build_without_its_extension_and_starts_nothing(config, tmp_path, capsys):
    (tmp_path / "Game v1.2.x86_64").touch()

    assert main(["check", config("behaviors: {Ball: {}}"), "--env", "Game v1.2"]) == 0

    assert capsys.readouterr() == (
        "The config is valid.\n  behaviors.Ball: ppo, 500,000 steps\n",
        "",
    )
    assert len(list(tmp_path.iterdir())) == 2


def test_check_lists_the_scenes_when_one_is_misspelt(config, capsys):
    assert main(["check", config("behaviors: {}"), "--env=scene:bal"]) == 1
    assert "ball, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainer", "key"),
    [
        ("ppo", "buffer_size"),
        ("appo", "batch_size"),
        ("poca", "buffer_size"),
        ("sac", "buffer_init_steps"),
        ("sac", "batch_size"),
    ],
)
def test_a_run_without_an_update_fails_check_and_trains_with_a_warning(
    config, training, capsys, trainer, key
):
    behavior = {"trainer_type": trainer, "max_steps": 20000, "hyperparameters": {key: 30000}}
    path = config(json.dumps({"behaviors": {"Ball": behavior}}))
    message = f"max_steps (20,000) is too few for {key} (30,000)"

    for words, status, is_told in [
        (["check"], 1, True),
        (["train"], 0, True),
        (["check", "--inference"], 0, False),
        (["train", "--inference"], 0, False),
        (["check", "--max-steps=30001"], 0, False),
    ]:
        assert main([*words, path]) == status
        assert (message in "".join(capsys.readouterr())) == is_told


@pytest.mark.parametrize("command", ["check", "train"])
def test_it_is_said_once_that_the_games_reward_is_not_used(config, training, capsys, command):
    path = config("behaviors: {A: &a {reward_signals: {rnd: {}}}, B: *a, C: {}}")

    assert main([command, path]) == 0

    said = "".join(capsys.readouterr())
    assert said.count("the game's own reward is not used") == 1
    assert "behaviors.A, behaviors.B: reward_signals has no extrinsic" in said


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("network_settings: {hidden_units: 2e6}", "network_settings.hidden_units (2000000)"),
        ("network_settings: {num_layers: 1e200}", "num_layers (9999"),
        ("network_settings: {memory: {memory_size: 4e6}}", "memory_size (4000000)"),
        ("reward_signals: {rnd: {encoding_size: 2e6}}", "rnd.network_settings.hidden_units"),
    ],
)
def test_a_network_that_cannot_fit_is_refused_by_its_setting(
    config, training, capsys, command, keys, named
):
    assert main([command, config(f"behaviors: {{Ball: {{{keys}}}}}")]) == 1

    err = capsys.readouterr().err
    assert named in err
    assert "GB of memory" in err
    assert not training.received


def test_train_hands_on_the_resolved_settings(config, training):
    path = config("behaviors: {Ball: {trainer_type: sac, network_settings: {memory: {}}}}")

    assert main(["train", path, "--run=first", "--load"]) == 0

    [settings] = training.received
    assert settings.behaviors["Ball"].trainer_type == "sac"
    assert settings.checkpoint_settings.run_id == "first"
    assert settings.checkpoint_settings.resume


def test_train_refuses_an_unsupported_feature_before_it_starts(config, training, capsys):
    assert main(["train", config("behaviors: {Ball: {reward_signals: {}}}")]) == 1

    err = capsys.readouterr().err
    assert "no reward signal" in err
    assert "Traceback" not in err
    assert not training.received


@pytest.mark.parametrize(
    ("text", "flags", "traceback"),
    [("debug: false", [], False), ("debug: false", ["--debug"], True), ("debug: true", [], True)],
)
def test_tracebacks_are_for_debug(config, training, capsys, text, flags, traceback):
    training.failure = ZeroDivisionError("by zero")

    assert main(["train", config(text), *flags]) == 1

    err = capsys.readouterr().err
    assert "ZeroDivisionError: by zero" in err
    assert ("Traceback" in err, "--debug" in err) == (traceback, not traceback)


def test_an_early_ctrl_c_ends_quietly(config, training, capsys):
    training.failure = KeyboardInterrupt()

    assert main(["train", config("behaviors: {}")]) == 130
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("words", "expected"),
    [(["train", "--nonsense"], "--nonsense"), (["ball.yaml"], "tiltyard train ball.yaml")],
)
def test_a_usage_error_has_status_2(words, expected, capsys):
    assert main(words) == 2
    assert expected in capsys.readouterr().err


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tiltyard {__version__}\n"


@pytest.mark.parametrize("words", [["train", "--help"], ["check", "scene:ball"]])
def test_help_and_check_import_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "tiltyard", *words]

    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "numba", "grpc"}
