import runpy

import pytest

from tests.support.builds import ROOT, make_build, read_report
from tests.support.runs import Results

EXAMPLES = ROOT / "examples"


def run(example, *arguments):
    return runpy.run_path(str(EXAMPLES / example))["main"](*map(str, arguments))


def test_the_arena_curriculum_sends_its_second_arena_once_the_first_is_mastered(
    tmp_path, monkeypatch
):
    folder, report = EXAMPLES / "arena_curriculum", tmp_path / "report.jsonl"
    monkeypatch.chdir(folder)
    # Any policy earns over 1.5 in this game.
    player = ["--scene", "images", "--behavior", "AnimalAI", "--report", str(report)]

    Results(tmp_path).train(
        folder / "config.yaml", str(make_build(tmp_path)), env_args=player, max_steps=600
    )

    first, second = read_report(report, "message")
    assert first["channel"] == second["channel"] == "9c36c837-cad5-498a-b675-bc19c9370072"
    assert (first["step"], first["text"].encode()) == (0, (folder / "open_field.yaml").read_bytes())
    assert second["text"].encode() == (folder / "detour.yaml").read_bytes()
    assert second["step"] >= 50 * 5 / 2  # episodes, their length, agents


def test_the_camera_environment_sets_and_reads_properties(tmp_path, capsys):
    run("camera_env.py", make_build(tmp_path), "--scene", "solo-camera", "--step-property", "tick")

    assert capsys.readouterr().out.splitlines() == [
        "uint8 (20, 24, 3) {'tick': 6.0, 'brightness': 0.25}",
        "uint8 (20, 24, 3) {'tick': 12.0, 'brightness': 1.0}",
    ]


def test_stable_baselines_learns_from_a_build(tmp_path):
    pytest.importorskip("stable_baselines3")
    pytest.importorskip("torch").set_num_threads(1)  # idle threads would spin on the player's core

    before, after = run("stable_baselines.py", make_build(tmp_path), 1500)

    assert after > before + 1  # the best is 5, and doing nothing earns 0
