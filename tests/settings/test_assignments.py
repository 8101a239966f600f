import pytest
import yaml

import tiltyard
from tiltyard.cli.flags import parse
from tiltyard.envs.configs import settings_for
from tiltyard.errors import SettingsError

TWO = {"behaviors": {"Ball": {"hyperparameters": {"beta": 0.5}}, "v1.2": {"trainer_type": "sac"}}}
LESSONS = [
    {
        "name": "easy",
        "value": 1,
        "completion_criteria": {"measure": "reward", "behavior": "Ball", "threshold": 1},
    },
    {"name": "hard", "value": 2},
]


def load(config, *assignments, flags=()):
    words = [word for each in assignments for word in ("--set", each)]
    return settings_for(config, parse("train", [*words, *flags]).overrides)


def test_a_behaviours_key_reaches_every_behaviour_and_the_defaults():
    settings = load(TWO | {"default_settings": {}}, "hyperparameters.learning_rate=1e-3")

    rates = [each.hyperparameters.learning_rate for each in settings.behaviors_by_place.values()]
    assert rates == [0.001] * 3
    assert settings.behaviors["Ball"].hyperparameters.beta == 0.5


def test_a_hyperparameter_reaches_only_the_trainers_that_have_it():
    assert load(TWO, "hyperparameters.tau=0.5").behaviors["v1.2"].hyperparameters.tau == 0.5


def test_a_full_path_reaches_one_behaviour_and_beats_a_flag():
    behaviors = load(TWO, "behaviors.v1.2.max_steps=1e6", flags=["--max-steps", "7"]).behaviors

    assert [each.max_steps for each in behaviors.values()] == [7, 1_000_000]


def test_a_behaviour_that_is_not_listed_starts_from_the_defaults():
    settings = load({"default_settings": {"time_horizon": 9}}, "behaviors.a.b.max_steps=5")

    assert (settings.behaviors["a.b"].max_steps, settings.behaviors["a.b"].time_horizon) == (5, 9)
    assert settings.default_settings.max_steps == 500_000


def test_the_last_assignment_to_a_key_wins():
    settings = load(TWO, "max_steps=1", "behaviors.Ball.max_steps=2", "max_steps=3")

    assert settings.behaviors["Ball"].max_steps == 3


@pytest.mark.parametrize("trainer", [["--trainer", "sac"], ["--set", "trainer_type=sac"]])
def test_a_new_trainer_drops_the_files_tuning_but_not_the_typed_one(trainer):
    ball = load(TWO, "hyperparameters.tau=0.5", flags=trainer).behaviors["Ball"]

    assert (ball.trainer_type, ball.hyperparameters.tau) == ("sac", 0.5)


@pytest.mark.parametrize("defaults", [{}, {"default_settings": {}}])
def test_signals_are_added_to_the_extrinsic_one_and_removed_with_null(defaults):
    added = load(TWO | defaults, "reward_signals.curiosity.strength=0.02")
    removed = load(added.as_written(), "reward_signals.curiosity=null")

    assert list(added.behaviors["Ball"].reward_signals.in_use) == ["extrinsic", "curiosity"]
    assert list(removed.behaviors["Ball"].reward_signals.in_use) == ["extrinsic"]


@pytest.mark.parametrize(
    ("word", "key", "value"),
    [
        ("threaded=true", "threaded", True),
        ("'max_steps=1_000'", "max_steps", 1000),
        ("max_steps = 5", "max_steps", 5),
        ("stop_at_reward=-1.5", "stop_at_reward", -1.5),
        ("stop_at_reward=null", "stop_at_reward", None),
        (r"init_path=C:\new runs\a=b #1.pt", "init_path", r"C:\new runs\a=b #1.pt"),
        ("checkpoint_interval=7", "checkpoint_interval", 7),
    ],
)
def test_values_are_read_as_in_a_file(word, key, value):
    config = {"default_settings": {"stop_at_reward": 3, "even_checkpoints": True}}

    assert getattr(load(config, word).default_settings, key) == value


def test_a_mapping_adds_to_its_section_and_a_list_replaces_its_own():
    config = TWO | {"env_settings": {"env_args": ["old"]}}

    settings = load(config, "hyperparameters={epsilon: 0.3}", "env_settings.env_args=[-a, 2]")

    hyperparameters = settings.behaviors["Ball"].hyperparameters
    assert (hyperparameters.beta, hyperparameters.epsilon) == (0.5, 0.3)
    assert settings.env_settings.env_args == ("-a", "2")


def test_parameters_and_single_lessons_can_be_set():
    config = TWO | {"environment_parameters": {"wall": {"curriculum": LESSONS}}}
    lesson = "environment_parameters.wall.curriculum[0].completion_criteria.threshold=4"

    parameters = load(config, lesson, "environment_parameters.wall.x=3").environment_parameters

    assert parameters["wall"].curriculum[0].completion_criteria.threshold == 4
    assert parameters["wall.x"].curriculum[0].value.value == 3


def test_a_resumed_run_takes_assignments_over_its_own_config(tmp_path):
    auto = {"default_settings": {"trainer_type": "auto"}}
    saved = load(auto | {"behaviors": {"Ball": {"trainer_type": "ppo", "time_horizon": 9}}})
    (tmp_path / "run").mkdir()
    (tmp_path / "run/configuration.yaml").write_text(yaml.safe_dump(saved.as_saved()))
    changes = ["hyperparameters.beta=0.5", "self_play.window=3", "checkpoint_settings.run_id=run"]

    settings = load(None, *changes, flags=["--resume", "--results-dir", str(tmp_path)])

    ball = settings.behaviors["Ball"]
    assert (ball.time_horizon, ball.hyperparameters.beta, ball.self_play.window) == (9, 0.5, 3)


@pytest.mark.parametrize(
    ("config", "word", "message"),
    [
        (TWO, "hyperparameters.learnig_rate=1", "did you mean learning_rate"),
        (TWO, "hyperparams.beta=1", "did you mean hyperparameters"),
        (TWO, "learning_rate=1", "did you mean hyperparameters.learning_rate"),
        (TWO, "gamma=1", "did you mean reward_signals.extrinsic.gamma"),
        (TWO, "network_settings.hiden_units=1", "did you mean hidden_units"),
        (TWO, "Ball.max_steps=1", "did you mean behaviors.Ball.max_steps"),
        (TWO, "behaviors.Bal.max_steps=1", "no behaviour 'Bal'; did you mean Ball"),
        (TWO, "behaviors.Ball?team=1.max_steps=1", r"leave out the \?team="),
        (TWO, "behaviors.Ball.hyperparameters.tau=1", "it is for sac"),
        (TWO, "max_steps=many", "command line has 1 problem:\n  --set max_steps: 'many' is not a"),
        (TWO, "max_steps.x=1", "max_steps has no key 'x'"),
        (TWO, "max_steps", "KEY=VALUE"),
        (TWO, "stats_writers=[a,", "not valid YAML"),
        (TWO, "environment_parameters.a.curriculum.1.value=1", "has 0 lessons"),
        (TWO | {"default_settings": {}}, "behaviors.Ball.reward_signals.extrinsic=", "strength"),
        (None, "hyperparameters.beta=1", "name one with --trainer"),
        ({}, "max_steps=1", "no behaviour to give it to"),
    ],
)
def test_a_mistake_is_named_with_its_cure(config, word, message):
    with pytest.raises(SettingsError, match=message):
        load(config, word)


def test_python_takes_dotted_keys_or_nested_ones_and_leaves_the_config_alone():
    dotted = tiltyard.load_settings(TWO, overrides={"hyperparameters.beta": 0.1})
    nested = tiltyard.load_settings(TWO, overrides={"hyperparameters": {"beta": 0.1}})

    assert dotted == nested
    assert dotted.behaviors["Ball"].hyperparameters.beta == 0.1
    assert TWO["behaviors"]["Ball"] == {"hyperparameters": {"beta": 0.5}}


def test_trackers_are_added_to_the_writers_once():
    config = TWO | {"stats_writers": ["mine:Writer", "wandb"]}

    settings = load(config, flags=["--track", "mlflow", "--track", "wandb", "--track", "mlflow"])

    assert settings.stats_writers == ("mine:Writer", "wandb", "mlflow")
    assert tiltyard.load_settings(TWO, track="wandb").stats_writers == ("wandb",)
