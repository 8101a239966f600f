"""`tiltyard pull`, with the real client, and what can then be done with the run."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml

from tests.evaluation.models import constant_actor, save
from tests.support.ml_agents import STEP, write_run
from tiltyard import TiltyardError, load_policy, load_settings
from tiltyard.checkpoints.checkpoint import encode
from tiltyard.checkpoints.loading import read_newest
from tiltyard.evaluation.curves import read_curves
from tiltyard.evaluation.spaces import save_spaces
from tiltyard.hub import download
from tiltyard.hub.client import Repository
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

REPO = "ada/ppo-Ball"
PULL = ("pull", "--repo-id", REPO, "--local-dir", "pulled")
PULLED = Path("pulled", "ppo-Ball")
EVAL = ("--env", "scene:ball", "--episodes", "20", "--seed", "3", "--json")
TRAP = "import pathlib; pathlib.Path('sprung').touch()"


def files_of(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def score(printed):
    scores, _ = json.JSONDecoder().raw_decode(printed)
    return scores["Ball"] | {"model": None}


def test_a_pushed_run_evaluates_the_same_elsewhere_and_resumes(tiltyard, run):
    elsewhere = Path("Zoë's runs", "ppo-Ball")
    tiltyard("push", "--repo-id", REPO, "--local-dir", run)
    tiltyard("pull", "--repo-id", REPO, "--local-dir", elsewhere.parent)

    assert score(tiltyard("eval", elsewhere, *EVAL)) == score(tiltyard("eval", run, *EVAL))

    for folder in (run, elsewhere):
        place = ("--results-dir", folder.parent, "--run-id", folder.name)
        tiltyard("train", "--resume", *place, "--max-steps", "1800")
    here, there = (read_newest(folder / "Ball") for folder in (run, elsewhere))
    assert there.step == here.step >= 1800
    assert there.lessons == {"gravity": 1}
    for name, weight in here.state["weights"].items():
        assert there.state["weights"][name].equal(weight), name
    ((curve,), (its_curve,)) = (read_curves(f / "Ball").values() for f in (run, elsewhere))
    assert its_curve.values.tolist() == curve.values.tolist()


def test_a_run_that_mlagents_pushed_resumes(tiltyard, hub, tmp_path):
    theirs = write_run(tmp_path / "theirs")
    network = {"hidden_units": 16, "normalize": True}
    config = {"behaviors": {"Ball": {"network_settings": network, "max_steps": STEP + 100}}}
    (theirs / "configuration.yaml").write_text(yaml.safe_dump(config))
    hub.publish(REPO, files_of(theirs))

    assert "Not downloaded: run_logs/Player-0.log" in tiltyard(*PULL)
    printed = tiltyard("train", PULLED / "configuration.yaml", "--resume", "--env", "scene:ball")

    assert f"from step {STEP}" in printed
    assert read_newest(PULLED / "Ball").step >= STEP + 100


def share_pendulum(tiltyard, env_path):
    """Its model gives 0.5, which Pendulum's bounds make 1. Returns what pull has printed."""
    run, spec = Path("own"), BehaviorSpec((ObservationSpec("o", (3,)),), ActionSpec(continuous=1))
    (run / "Agent").mkdir(parents=True)
    save(run / "Agent.onnx", constant_actor(spec, [1.5]))
    config = {"behaviors": {"Agent": {}}, "env_settings": {"env_path": env_path}}
    (run / "configuration.yaml").write_text(yaml.safe_dump(config))
    save_spaces(run, load_settings(env=gymnasium.make("Pendulum-v1")).env_settings)
    tiltyard("push", "--repo-id", REPO, "--local-dir", run)
    return tiltyard(*PULL)


def test_a_run_from_a_notebook_predicts_the_same_elsewhere(tiltyard):
    assert "object:" not in share_pendulum(tiltyard, "object:make")

    for run in ("own", PULLED):
        action = load_policy(run, deterministic=True).predict(np.zeros(3))
        assert action.tolist() == pytest.approx([1])


def test_a_gymnasium_game_that_is_left_out_is_not_taken_for_the_editor(tiltyard):
    printed = share_pendulum(tiltyard, "python:secret:make")

    assert "--env python:MODULE:FACTORY" in printed
    assert "secret" not in (PULLED / "configuration.yaml").read_text()
    with pytest.raises(TiltyardError, match="needs the environment's spaces"):
        load_policy(PULLED).predict(np.zeros(3))


@pytest.fixture
def hostile(hub, run, tmp_path, monkeypatch):
    """Every key of its config that could act outside the run does, and so do its other files."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "trap.py").write_text(TRAP)
    (tmp_path / "victim").mkdir()
    config = yaml.safe_load((run / "configuration.yaml").read_text())
    ball = config["behaviors"]["Ball"]
    ball |= {"init_path": "victim/model.pt", "max_steps": 1300}
    ball["network_settings"]["encoder"] = "trap:make"
    ball["reward_signals"]["extrinsic"]["network_settings"]["encoder"] = "trap:make"
    config["env_settings"] |= {"env_path": "python:trap:make", "listen": "127.0.0.1"}
    config["checkpoint_settings"] |= {"results_dir": ".", "run_id": "victim", "force": True}
    config["checkpoint_settings"] |= {"export_to": "victim", "initialize_from": "first"}
    config["distributed_settings"]["ray_address"] = "127.0.0.1:1"
    config["stats_writers"] = ["trap:Writer"]
    text = yaml.safe_dump(config)
    places = ["", "Ball/", "run_logs/replacing/", "run_logs/replaced_run/"]
    files = files_of(run) | {f"{place}configuration.yaml": text for place in places}
    files |= dict.fromkeys(["trap.py", "../out.pt", "..\\out.pt", "C:/out.pt", "NUL/a.pt"], TRAP)
    status = json.loads(files["run_logs/training_status.json"])
    status["Ball"]["checkpoints"][0]["file_path"] = "victim/model.onnx"
    hub.publish(REPO, files | {"run_logs/training_status.json": json.dumps(status)})


def test_a_strangers_run_runs_no_code_and_stays_in_its_folder(tiltyard, hostile, tmp_path):
    before = files_of(tmp_path)

    printed = tiltyard(*PULL)
    assert [name for name, data in files_of(PULLED).items() if b"victim" in data] == []
    assert [name for name, data in files_of(PULLED).items() if b"trap" in data] == []
    game = ("--env", "scene:ball")
    tiltyard("train", "--resume", "--results-dir", "pulled", "--run-id", "ppo-Ball", *game)
    tiltyard("train", PULLED / "configuration.yaml", "--resume", "--max-steps", "1500", *game)
    assert "holds an earlier run" in tiltyard("train", PULLED / "configuration.yaml", status=1)
    tiltyard("eval", PULLED / "Ball", *EVAL)
    tiltyard("export", PULLED / "Ball" / "checkpoint.pt", "-o", PULLED / "again.onnx")

    assert read_newest(PULLED / "Ball").step >= 1500
    outside = {k: v for k, v in files_of(tmp_path).items() if not k.startswith("pulled/ppo-Ball/")}
    assert outside == before
    for left_out in (
        "env_path: python:trap:make",
        "stats_writers",
        "encoder: trap:make",
        "trap.py",
    ):
        assert left_out in printed


def test_an_encoder_stays_only_if_the_user_names_it(tiltyard, hostile):
    tiltyard(*PULL, "--encoder", "trap:make")
    tiltyard(*PULL, "--encoder", "other:make", "--run-id", "other")

    assert "encoder: trap:make" in (PULLED / "configuration.yaml").read_text()
    assert ":make" not in Path("pulled/other/configuration.yaml").read_text()
    assert not Path("sprung").exists()


def test_an_encoder_that_only_a_checkpoint_names_is_never_imported(tiltyard, hub, hostile, run):
    saved = read_newest(run / "Ball")
    network = saved.network_settings.replace(encoder="trap:make")
    data, _ = encode(replace(saved, network_settings=network))
    hub.repositories[REPO].files["Ball/checkpoint.pt"] = data
    tiltyard(*PULL)

    assert "--encoder trap:make" in tiltyard("eval", PULLED, *EVAL, status=1)
    export = ("export", PULLED / "Ball" / "checkpoint.pt", "-o", "model.onnx")
    assert "--encoder trap:make" in tiltyard(*export, status=1)
    resumed = tiltyard("train", PULLED / "configuration.yaml", "--resume", "--env", "scene:ball")
    assert "was trap:make and is now built in" in resumed
    assert not Path("sprung").exists()


def test_it_replaces_nothing(tiltyard, hub, run):
    hub.publish(REPO, {"Ball.onnx": "theirs"})
    before = files_of(run)

    printed = tiltyard(*PULL, "--local-dir", "results", "--run-id", "first", status=1)

    assert "exists already" in printed
    assert files_of(run) == before


def test_it_spares_a_run_that_starts_during_the_download(tiltyard, hub):
    def start_a_run(method, path):
        PULLED.mkdir(parents=True, exist_ok=True)
        (PULLED / "Ball.onnx").write_text("mine")

    hub.publish(REPO, {"Ball.onnx": "theirs"})
    hub.refuses = start_a_run

    assert "exists already" in tiltyard(*PULL, status=1)
    assert files_of(PULLED.parent) == {"ppo-Ball/Ball.onnx": b"mine"}


@pytest.mark.parametrize("step", [(Repository, "download"), (download, "write_file")])
def test_ctrl_c_leaves_nothing_and_the_next_pull_is_whole(tiltyard, hub, monkeypatch, step):
    files = {"A.onnx": b"a", "B.onnx": b"b"}
    hub.publish(REPO, files)
    real = getattr(*step)

    def interrupted_at_the_second(*arguments):
        if any(str(each).endswith("B.onnx") for each in arguments):
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(*step, interrupted_at_the_second)
        tiltyard(*PULL, status=130)

    assert [*PULLED.parent.glob("*")] == []
    tiltyard(*PULL)
    assert files_of(PULLED) == files


def test_a_failed_download_leaves_nothing(tiltyard, hub):
    hub.publish(REPO, {"A.onnx": "a", "B.onnx": "b"})
    hub.refuses = lambda method, path: method == "GET" and path.endswith("B.onnx")

    assert f"Cannot pull {REPO}" in tiltyard(*PULL, status=1)
    assert not PULLED.parent.exists()


def test_an_earlier_commit_can_be_pulled(tiltyard, hub):
    hub.publish(REPO, {"Ball.onnx": "old"})
    hub.repositories[REPO].commits.append({"Ball.onnx": b"new"})

    tiltyard(*PULL, "--revision", f"{1:040}")

    assert files_of(PULLED) == {"Ball.onnx": b"old"}


def test_the_models_arrive_without_a_config_that_cannot_be_read(tiltyard, hub):
    config = "behaviors: !!python/object/apply:os.mkdir [sprung]"
    hub.publish(REPO, {"Ball.onnx": "model", "configuration.yaml": config})

    assert "no config that can be read" in tiltyard(*PULL)
    assert files_of(PULLED) == {"Ball.onnx": b"model"}
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--repo-id", "ada/absent"), "no such repository"),
        (("--repo-id", "eve/private"), "refuses your token"),
        (("--repo-id", "ada/empty"), "holds no .onnx model"),
        (("--repo-id", "ada/.."), "USER/NAME"),
        (("--revision", "absent"), "Check --revision"),
        (("--run-id", "../out"), "not a folder inside"),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(tiltyard, hub, tmp_path, flags, advice):
    hub.publish(REPO, {"Ball.onnx": "model"})
    hub.publish("eve/private", {"Ball.onnx": "model"}, private=True)
    hub.publish("ada/empty", {"README.md": "Soon."})

    assert advice in tiltyard(*PULL, *flags, status=1)
    assert [*tmp_path.iterdir()] == []
