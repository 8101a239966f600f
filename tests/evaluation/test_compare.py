import json

import pytest
import yaml

from tests.evaluation.events import record
from tests.support.runs import SAC, config
from tiltyard.cli.main import main
from tiltyard.metrics import tags


@pytest.fixture
def compare(capsys):
    def rows(*paths):
        assert main(["compare", "--json", *map(str, paths)]) == 0
        return {
            row["name"]: row for row in json.loads(capsys.readouterr().out)["behaviors"]["Ball"]
        }

    return rows


@pytest.fixture
def lines(capsys):
    def words_of_each(*paths):
        assert main(["compare", *map(str, paths)]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return words_of_each


def make(run, written, points=((100, 10, 1),), **more):
    """As mlagents-learn leaves a run: a config and an event file."""
    record(run, 1, points, **more)
    (run / "configuration.yaml").write_text(yaml.safe_dump(written))


def test_the_final_reward_is_the_mean_of_the_last_tenth_with_the_groups(tmp_path, compare):
    points = [(100, 10, 9), (850, 20, 0), (950, 30, 2), (1000, 75, 4)]
    make(tmp_path / "run", config(), points, beside={tags.GROUP_CUMULATIVE_REWARD: 10})

    row = compare(tmp_path)["run"]

    assert (row["steps"], row["seconds"]) == (1000, 75)
    assert (row["final_reward"], row["best_reward"]) == (13, 19)
    assert row["final_reward_interval"] is None


def test_rewards_of_an_earlier_lesson_do_not_count(tmp_path, compare):
    lesson = tags.lesson_number("wall")
    make(tmp_path / "run", config(), [(980, 1, 50)], beside={lesson: 0})
    record(tmp_path / "run", 2, [(990, 1, 30), (995, 2, 3), (1000, 3, 1)], beside={lesson: 1})

    row = compare(tmp_path)["run"]

    assert (row["final_reward"], row["best_reward"]) == (2, 3)


def test_a_studys_trials_come_in_their_order(tmp_path, compare):
    for name in ("10", "2-1", "2-0", "2", "0"):
        make(tmp_path / "trials" / name, config())

    assert list(compare(tmp_path)) == ["0", "2", "2-*", "10"]


def test_seeds_are_one_row_with_an_interval(tmp_path, compare, lines):
    for seed, steps in enumerate([100, 100, 400]):
        make(tmp_path / f"ppo-{seed}", config(env_settings={"seed": seed}), [(steps, 61, seed + 1)])

    [row] = compare(tmp_path / "ppo").values()

    margin = 4.303 / 3**0.5  # Student's t for 2 degrees of freedom
    assert row["final_reward_interval"] == pytest.approx([2 - margin, 2 + margin], abs=1e-3)
    assert [run["final_reward"] for run in row["runs"]] == [1, 2, 3]
    shown = lines(tmp_path)
    assert "ppo-* 3 200 0:01:01 2.000 (-0.484 to 4.484) 2.000 (-0.484 to 4.484)" in shown
    assert "The seeds of ppo-* are uneven: they have 100 to 400 steps." in shown


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (config(), config({"hyperparameters": {"beta": 0.005}}, env_settings={"seed": 3}), {}),
        (config(), config({"time_horizon": 9}), {"time_horizon": [8, 9]}),
        (config(), {"behaviors": {"Ball": config()["default_settings"], "Other": {}}}, {}),
        (
            config(),
            config({"reward_signals": {"extrinsic": {}, "curiosity": {}}}),
            {"reward_signals.curiosity": [None, True]},
        ),
        (
            config({"hyperparameters": {"learning_rate_schedule": "constant"}}),
            config(SAC, {"hyperparameters": {"buffer_size": 256}}),
            {"trainer_type": ["ppo", "sac"]},
        ),
        (
            config(),
            config(environment_parameters={"seed": 7}, torch_settings={"device": "cpu"}),
            {"environment_parameters.seed": [None, 7], "torch_settings.device": [None, "cpu"]},
        ),
    ],
)
def test_only_settings_that_differ_in_effect_are_listed(tmp_path, compare, first, second, expected):
    make(tmp_path / "a", first)
    make(tmp_path / "b", second)

    a, b = (row["settings"] for row in compare(tmp_path).values())

    assert {key: [a[key], b[key]] for key in a} == expected


def test_the_settings_are_laid_out_the_narrower_way(tmp_path, lines):
    for number in range(1, 7):
        make(tmp_path / f"try-{number}", config({"time_horizon": number}))
    make(tmp_path / "z", config({"time_horizon": 9, "threaded": True, "summary_freq": 7}))

    assert {"Run time_horizon", "try-3 3"} <= {*lines(tmp_path / "try-*")}
    assert {"Setting try-1 z", "threaded false true"} <= {
        *lines(tmp_path / "try-1", tmp_path / "z")
    }


def test_a_damaged_config_and_a_run_without_rewards_keep_their_rows(tmp_path, capsys, lines):
    make(tmp_path / "good", config(), beside={tags.ELO: 1250})
    make(tmp_path / "young", config(), [])
    make(tmp_path / "torn", ["no", "config"])

    shown = lines(tmp_path)

    assert shown[2:5] == [
        "good 1 100 0:00:10 1.000 1.000 1250",
        "torn 1 100 0:00:10 1.000 1.000 -",
        "young 1 0 - - - -",
    ]
    assert "young has recorded no reward." in shown
    assert "ELOs of two runs do not compare" in shown[-1]
    assert main(["compare", "--json", str(tmp_path / "torn")]) == 0
    output = capsys.readouterr()
    assert '"settings": null' in output.out
    assert "torn are not compared" in output.err


def test_several_runs_end_with_their_table(tmp_path, capsys):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(config({"max_steps": 1000})))
    line = ["train", str(path), "--env", "scene:ball", "--results-dir", str(tmp_path)]
    assert main([*line, "--num-runs", "2"]) == 0
    training = capsys.readouterr().out

    assert main(["compare", str(tmp_path / "ppo")]) == 0

    table = capsys.readouterr().out
    assert "ppo-*  2 " in table
    assert training.endswith(table)
