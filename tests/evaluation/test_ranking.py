import json
import shutil

import pytest
import yaml

from tests.evaluation.models import constant_actor, random_actor, save
from tests.support.builds import free_port, running_player
from tests.support.runs import config
from tiltyard.cli.main import main
from tiltyard.envs.scenes import make_scene
from tiltyard.evaluation.ranking import rank_models
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

PLAIN = BehaviorSpec((ObservationSpec("vector", (2,)),), ActionSpec(continuous=1))
MIXED = BehaviorSpec(PLAIN.observations, ActionSpec(continuous=1, branches=(3, 2)))
DUEL = make_scene("duel", 0).spec


def output_of(capsys, *words):
    assert main(["eval", *map(str, words)]) == 0, capsys.readouterr().err
    return capsys.readouterr()


def paddle(follows):
    """It moves towards the ball, or away from it."""
    actor = constant_actor(DUEL, [0, 0, 0])
    [first] = (each for each in actor.parameters() if each.shape == (8, 6))
    for each in actor.parameters():
        each.zero_()
    gap = 40 if follows else -40
    first[:2, 0], first[:2, 3] = first.new_tensor([gap, -gap]), first.new_tensor([-gap, gap])
    actor.head.weight[1, 0] = actor.head.weight[2, 1] = 1
    return actor


def test_one_press_of_play_ranks_every_save_once_and_passes_over_a_damaged_one(tmp_path, capsys):
    for name, action in {"Echo": 0.6, "Echo-best": 1.2, "Echo/Echo-100": 1.8}.items():
        save(tmp_path / f"{name}.onnx", constant_actor(PLAIN, [action]))
    save(tmp_path / "Echo" / "Echo-100.pt", constant_actor(PLAIN, [3]))
    save(tmp_path / "Echo" / "Echo-50.pt", constant_actor(PLAIN, [0]))
    shutil.copy(tmp_path / "Echo.onnx", tmp_path / "Echo" / "Echo-300.onnx")
    (tmp_path / "Echo" / "Echo-200.onnx").write_text("torn")

    with running_player(port := free_port()):
        words = "--all", "--json", "--deterministic", "--episodes", 8, "--editor-port", port
        output = output_of(capsys, tmp_path, *words)

    ranked = json.loads(output.out)["Echo"]
    files = ["Echo/Echo-100.onnx", "Echo-best.onnx", "Echo.onnx", "Echo/Echo-50.pt"]
    assert [each["model"] for each in ranked] == [str(tmp_path / file) for file in files]
    assert [each["mean_return"] for each in ranked] == pytest.approx([3, 2, 1, 0])
    assert [each["step"] for each in ranked] == [100, None, 300, 50]
    assert ranked[2]["copies"] == [str(tmp_path / "Echo" / "Echo-300.onnx")]
    assert "Echo-200.onnx cannot be run" in output.err


def test_all_models_meet_the_same_episodes_even_without_a_seed(tmp_path, capsys):
    actor = random_actor(make_scene("ball", 0).spec)
    save(tmp_path / "Ball.onnx", actor)
    save(tmp_path / "Ball" / "Ball-1.pt", actor)

    first, second = rank_models(tmp_path, {"env_path": "scene:ball"}, 20, True)["Ball"].entries

    assert first.value == pytest.approx(second.value)
    assert first.result.own_return.margin > 0
    assert "is not clearly ahead of" in (
        output_of(capsys, tmp_path, "--all", "--env", "scene:ball", "--deterministic").out
    )


def test_each_behaviour_has_a_ranking_of_its_own(tmp_path, build):
    save(tmp_path / "Echo.onnx", constant_actor(PLAIN, [0]))
    better = save(tmp_path / "Echo" / "Echo-1.onnx", constant_actor(PLAIN, [1.5]))
    late = save(tmp_path / "Late.onnx", constant_actor(MIXED, [0, 9, 5, 0, 0, 9]))
    (tmp_path / "configuration.yaml").write_text(yaml.safe_dump(config()))

    flags = {"env_path": str(build), "env_args": ["--scene", "late"]}
    rankings = rank_models(tmp_path, flags, 20, deterministic=True)

    leaders = {name: each.entries[0] for name, each in rankings.items()}
    assert {name: (entry.candidate.file, entry.value) for name, entry in leaders.items()} == {
        "Echo": (better, 2.5),
        "Late": (late, 7),
    }
    assert not rankings["Echo"].rivals


def test_self_play_is_ranked_by_matches_against_the_final_model(tmp_path, capsys):
    save(tmp_path / "Duel.onnx", paddle(follows=False))
    best = save(tmp_path / "Duel-best.onnx", paddle(follows=True))
    words = tmp_path, "--all", "--env", "scene:duel", "--seed", 0
    assert "rank the models with --opponent" in output_of(capsys, *words).out
    (tmp_path / "configuration.yaml").write_text(yaml.safe_dump(config({"self_play": {}})))

    first, final = json.loads(output_of(capsys, *words, "--json").out)["Duel"]

    assert (first["model"], first["opponent"]) == (str(best), str(tmp_path))
    assert first["score_interval"][0] > 0.8
    assert final["score_interval"][0] < 0.5 < final["score_interval"][1]
    assert f" {first['score']:.1%} (" in output_of(capsys, *words).out


def test_a_match_names_the_stronger_model_only_if_that_is_clear(tmp_path, capsys):
    good, bad = (save(tmp_path / f"{each}.onnx", paddle(each)) for each in (True, False))

    def verdict(model, opponent):
        words = model, "--opponent", opponent, "--env", "scene:duel", "--seed", 0
        return output_of(capsys, *words).out.splitlines()[-1].strip()

    assert verdict(good, bad) == verdict(bad, good) == f"{good} is stronger."
    assert verdict(bad, bad).startswith("Neither is clearly stronger.")
