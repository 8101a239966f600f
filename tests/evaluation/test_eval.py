import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import yaml
from PIL import Image

from tests.evaluation.models import constant_actor, random_actor, save
from tests.support.builds import free_port, read_report, running_player
from tests.support.runs import config
from tiltyard.cli.main import main
from tiltyard.envs.scenes import make_scene
from tiltyard.evaluation import video
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

PLAIN = BehaviorSpec((ObservationSpec("vector", (2,)),), ActionSpec(continuous=1))
MIXED = BehaviorSpec(PLAIN.observations, ActionSpec(continuous=1, branches=(3, 2)))
BALL = make_scene("ball", 0)


@pytest.fixture
def judge(capsys):
    def run(*words):
        assert main(["eval", "--json", *map(str, words)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def ball(tmp_path):
    return save(tmp_path / "Ball.onnx", random_actor(BALL.spec))


def test_a_run_plays_each_behaviour_in_the_lesson_that_it_reached(tmp_path, build, judge):
    run, report = tmp_path / "run", tmp_path / "report"
    save(run / "Echo.onnx", constant_actor(PLAIN, [0]))
    best = save(run / "Echo-best.onnx", constant_actor(PLAIN, [1.5]))
    save(run / "Late" / "checkpoint.pt", constant_actor(MIXED, [0, 9, 5, 0, 0, 9]))
    lessons = [
        {"name": "low", "value": 1, "completion_criteria": {"behavior": "Echo"}},
        {"name": "high", "value": 7},
    ]
    written = {"environment_parameters": {"wall": {"curriculum": lessons}}}
    (run / "configuration.yaml").write_text(yaml.safe_dump(written))
    (run / "run_logs").mkdir()
    (run / "run_logs" / "training_status.json").write_text('{"wall": {"lesson_num": 1}}')

    game = ["--env", build, "--num-envs", 2, "--env-args", "--scene", "late", "--report", report]
    scores = judge(best, "--episodes", 20, "--deterministic", *game)

    assert scores["Echo"] == {
        "mean_return": 2.5,
        "return_interval": [2.5, 2.5],
        "mean_length": 5,
        "episodes": 20,
        "model": str(best),
    }
    # 1 for each decision, and 1 more at ages 0 and 3, where its first choice is forbidden.
    assert scores["Late"]["mean_return"] == 7
    assert {line["parameters"]["wall"] for line in read_report(report, "orders")} == {7}


def test_without_a_game_it_waits_for_the_editor_and_reports_group_returns(tmp_path, capsys):
    model, port = (
        save(tmp_path / "any.onnx", constant_actor(MIXED, [0, 9, 5, 0, 0, 9])),
        free_port(),
    )
    with running_player(port, "--scene", "teams"):
        words = [str(model), "--editor-port", str(port), "--episodes", "8", "--deterministic"]
        assert main(["eval", *words]) == 0

    output = capsys.readouterr()
    assert "pressing the Play button" in output.err
    assert "Mean return          7.000 (95% interval 7.000 to 7.000)" in output.out
    assert "Mean group return    14.000" in output.out  # the sum over a team of two


def test_it_says_when_a_model_played_itself(tmp_path, judge, capsys):
    model = save(tmp_path / "any.onnx", random_actor(make_scene("duel", 0).spec))
    words = [str(model), "--env", "scene:duel", "--episodes", "4"]

    [score] = judge(*words).values()
    assert main(["eval", *words]) == 0

    assert score["played_itself"] is True
    assert "played against itself" in score["note"]
    assert score["note"] in capsys.readouterr().out


def test_judging_changes_nothing_in_a_run_even_a_damaged_one(results, tmp_path, judge):
    def contents():
        files = results.path.rglob("*")
        return {f: (f.stat().st_mtime_ns, f.is_file() and f.read_bytes()) for f in files}

    results.train(config({"max_steps": 1000}))
    (results.path / "Ball" / "checkpoint.pt").write_bytes(b"torn")
    before = contents()

    judge(results.path, "--env", "scene:ball-sac", "--episodes", 2)
    assert main(["plot", str(results.path), "-o", str(tmp_path / "a.png")]) == 0

    assert contents() == before


def test_a_seed_fixes_the_result(ball, judge):
    def scores(seed):
        return judge(ball, "--env", "scene:ball", "--num-envs", 2, "--episodes", 30, "--seed", seed)

    assert scores(1) == scores(1) != scores(2)


def test_a_gymnasium_environment_is_judged_and_filmed(tmp_path, judge):
    spec = BehaviorSpec((ObservationSpec("", (4,)),), ActionSpec(branches=(2,)))
    model, film = save(tmp_path / "left.onnx", constant_actor(spec, [9, 0])), tmp_path / "a.gif"

    [score] = judge(model, "--env", "gym:CartPole-v1", "--episodes", 2, "--video", film).values()

    assert 8 <= score["mean_return"] == score["mean_length"] <= 11
    with Image.open(film) as gif:
        assert gif.size == (600, 400)
        assert gif.n_frames > 10


def test_an_mp4_has_a_frame_for_each_step(ball, judge, tmp_path):
    film, game = tmp_path / "a.mp4", ["--env", "scene:ball", "--env-args", "agents=1"]
    score = judge(ball, "--episodes", 1, "--video", film, *game)["Ball"]

    assert score["return_interval"] is None
    assert imageio_ffmpeg.count_frames_and_secs(film)[0] == score["mean_length"] + 1


def test_an_mp4_keeps_the_colours_of_a_picture_with_odd_sides(tmp_path):
    with video.recording(tmp_path / "a.MP4") as add:
        add(lambda: np.full((21, 33, 3), [200, 100, 20], np.uint8))

    details, frame = imageio_ffmpeg.read_frames(tmp_path / "a.MP4")
    assert details["size"] == (34, 22)
    assert list(frame[:3]) == pytest.approx([200, 100, 20], abs=5)


def test_a_long_gif_is_cut_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(video, "LONGEST_GIF", 3)
    with video.recording(tmp_path / "a.gif") as add:
        for shade in range(5):
            add(lambda shade=shade: np.full((4, 4, 3), 50 * shade, np.uint8))

    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 3
    assert "first 3 steps" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Ball.onnx --env scene:grid --video old.gif", "shaped [(8,)], but the game sends [(3,"),
        ("Ball.onnx --env scene:grid", "has 2 continuous actions, but the game wants discrete"),
        (". --env scene:grid", "has models only for 'Ball', 'Other'"),
        ("Ball.onnx --video old.gif", "To watch a Unity game, use --play"),
        ("Ball.onnx --env scene:ball --video a.avi", "ends in .gif or .mp4"),
        ("Ball.onnx --env scene:ball --video old.gif/a.gif", "Cannot write"),
        ("Ball.onnx --all --env scene:ball", "--all needs the folder of one run"),
        (". --all --opponent gone --env scene:ball", "gone does not exist"),
        ("Ball.onnx --opponent Ball.onnx --env scene:ball", "A match needs two teams"),
        (". --all --env scene:ball --video old.gif", "--video records one model"),
        ("Ball.onnx --episodes 0", "a whole number above 0"),
    ],
)
def test_mistakes_are_explained_and_lose_nothing(ball, monkeypatch, capsys, words, message):
    monkeypatch.chdir(ball.parent)
    save(Path("Other.onnx"), random_actor(PLAIN))
    Path("old.gif").write_text("kept")

    assert main(["eval", *words.split()]) != 0
    assert message in capsys.readouterr().err
    assert Path("old.gif").read_text() == "kept"
