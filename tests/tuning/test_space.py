"""What a study varies, with and without a `tune` section."""

import itertools
import re

import pytest
import yaml

from tests.support.runs import config
from tests.tuning.studies import RATE
from tiltyard.algorithms.registry import AUTO, TRAINERS
from tiltyard.cli.main import main
from tiltyard.errors import SettingsError
from tiltyard.settings.load import load_settings
from tiltyard.settings.support import require_supported, too_few_steps
from tiltyard.tuning.space import check_section, space_for, value_of, with_values


def settings_of(keys, **sections):
    return load_settings({"behaviors": {"A": keys}, **sections}, {})


def names(settings, behaviors=("A",)):
    return {each.name for each in space_for(settings, behaviors)}


@pytest.mark.parametrize("trainer", sorted(TRAINERS.keys() - {AUTO}))
@pytest.mark.parametrize("max_steps", [5000, 10**8])
def test_every_corner_of_a_trainers_space_can_be_trained(trainer, max_steps):
    memory = {"memory": {"sequence_length": 100}} if TRAINERS[trainer].takes_memory else {}
    keys = {"trainer_type": trainer, "max_steps": max_steps, "network_settings": memory}
    settings = settings_of(keys)
    space = space_for(settings, ["A"])

    assert RATE in names(settings)
    for ends in itertools.product(["low", "high"], repeat=2):  # batch and buffer are neighbours
        values = {d.name: d.value_at(getattr(d, ends[i % 2])) for i, d in enumerate(space)}
        changed = with_values(settings, values)
        require_supported(changed)
        hyper = changed.behaviors["A"].hyperparameters
        assert hyper.batch_size <= hyper.buffer_size
        assert list(too_few_steps(changed)) == []
        assert {name: value_of(changed, name) for name in values} == values


@pytest.mark.parametrize(
    ("trainer", "key"),
    [("ppo", "epsilon"), ("appo", "beta"), ("poca", "lambd"), ("sac", "tau"), ("dsac", "n_step")],
)
def test_a_trainers_own_keys_are_searched(trainer, key):
    assert f"hyperparameters.{key}" in names(settings_of({"trainer_type": trainer}))


def test_a_network_that_starts_from_a_checkpoint_keeps_its_size():
    width = "network_settings.hidden_units"

    assert width in names(settings_of({}))
    assert width not in names(settings_of({"init_path": "old.pt"}))


def test_several_behaviors_are_tuned_apart():
    settings = load_settings({"behaviors": {"A.1": {}, "B": {"trainer_type": "sac"}}}, {})

    found = names(settings, ["A.1", "B"])
    changed = with_values(settings, {f"behaviors.A.1.{RATE}": 0.5})

    assert {"behaviors.A.1.hyperparameters.beta", "behaviors.B.hyperparameters.tau"} <= found
    assert [b.hyperparameters.learning_rate for b in changed.behaviors.values()] == [0.5, 3e-4]


def test_a_key_that_follows_another_follows_the_trials_value():
    changed = with_values(
        settings_of({"trainer_type": "sac"}), {"hyperparameters.steps_per_update": 7}
    )

    assert changed.behaviors["A"].hyperparameters.reward_signal_steps_per_update == 7


def test_settings_survive_being_written_as_a_config():
    lessons = [
        {"name": "a", "value": 1, "completion_criteria": {"behavior": "A", "threshold": 1}},
        {"name": "b", "value": {"sampler_type": "uniform", "sampler_parameters": {"seed": 3}}},
    ]
    settings = settings_of(
        {"self_play": None, "time_horizon": 64},
        default_settings={"self_play": {}, "time_horizon": 5},
        environment_parameters={"mass": {"curriculum": lessons}},
        env_settings={"base_port": 5005},
    )

    assert load_settings(settings.as_given(), {}).as_written() == settings.as_written()


def test_a_section_replaces_the_space_and_takes_each_settings_type():
    section = yaml.safe_load(
        """
        hyperparameters.learning_rate: [1e-3, 1e-4]
        hyperparameters.lambd: {min: 0, max: 1}
        network_settings.num_layers: {min: 1.0, max: 3}
        network_settings.hidden_units: [[64, 32], 16]
        """
    )

    rate, lambd, layers, widths = space_for(settings_of({}, tune=section), ["A"])

    assert rate.choices == [0.001, 0.0001]
    assert lambd.value_at(0.91234) == 0.91
    assert repr(layers.value_at(2)) == "2"
    assert widths.choices == [[64, 32], 16]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"hyperparameters.lerning_rate": [1, 2]}, "did you mean learning_rate"),
        ({"hyperparameters.tau": [0.1, 0.2]}, "sac and dsac only"),
        ({"hyperparameters.lambd": {"min": 0.5, "max": 2}}, "1 or less"),
        ({"hyperparameters": {"beta": [1, 2]}}, "name one setting as --set does"),
        ({RATE: 0.1}, "a list or a range"),
        ({RATE: [0.1]}, "two or more"),
        ({RATE: {"min": 2, "max": 1}}, "a max that is above it"),
        ({RATE: {"min": 0, "max": 1, "log": True}}, "log needs a min above 0"),
        ({RATE: {"min": 0, "max": 1, "choices": [1, 2]}}, "either choices"),
        ({"threaded": {"min": 0, "max": 1}}, "no such range"),
        ({"max_steps": [10, 20]}, "would not compare"),
        ({"environment_parameters.mass": [1, 2]}, "would not compare"),
    ],
)
def test_a_wrong_section_is_explained(section, words):
    with pytest.raises(SettingsError, match=re.escape(words)) as refusal:
        check_section(settings_of({}, tune=section))

    assert "tune" in str(refusal.value)


def test_check_accepts_a_section_and_finds_its_mistakes(tmp_path, capsys):
    def check(key):
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config(tune={key: [0.1, 0.2]})))
        return main(["check", str(tmp_path / "c.yaml")])

    assert (check(RATE), check("hyperparameters.betta")) == (0, 1)
    assert "did you mean beta?" in capsys.readouterr().err


def test_train_passes_over_a_section(results):
    results.train(config({"max_steps": 300}, tune={RATE: [0.1, 0.2]}))

    saved = load_settings(results.path / "configuration.yaml", {})
    assert (saved.tune, saved.behaviors["Ball"].hyperparameters.learning_rate) == (None, 3e-4)
