from pathlib import PurePath
from typing import get_args

import pytest

from tiltyard.algorithms.registry import TRAINERS
from tiltyard.hub.config import shared_config
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.game import EngineSettings
from tiltyard.settings.load import load_settings
from tiltyard.settings.parameters import ParameterSettings
from tiltyard.settings.section import Section


def game_of(path, *arguments):
    flags = {"env_path": path, "env_args": arguments, "num_envs": 2}
    shared = shared_config(load_settings({"default_settings": {}}, flags), PurePath(), bool)
    load_settings(shared.data, {})  # it is still a valid config
    return shared.game


@pytest.mark.parametrize("path", ["scene:ball", "gym:CartPole-v1", "gym:ALE/Pong-v5"])
def test_a_game_that_names_no_code_stays(path):
    assert game_of(path, "agents=4") == f"--env {path} --env-args agents=4"


@pytest.mark.parametrize(
    "game",
    [
        ["Builds/Game"],
        ["scene:../game"],
        ["gym:module:Game-v0"],
        ["pettingzoo:module"],
        ["python:module:make"],
        ["gym:Ant-v5", "xml_file=ant.xml"],
    ],
)
def test_any_other_game_is_left_to_the_user(game):
    is_build = game[0].startswith(("Builds", "scene:"))

    assert game_of(*game) == f"--env {'PATH/TO/THE/BUILD' if is_build else 'python:MODULE:FACTORY'}"


def test_a_config_of_mlagents_gains_no_key_that_it_would_refuse():
    ball = {"trainer_type": "ppo", "hyperparameters": {"beta": 0.1}, "network_settings": {}}

    shared = shared_config(load_settings({"behaviors": {"Ball": ball}}, {}), PurePath(), bool)

    assert shared.data["behaviors"] == {"Ball": ball}


def text_keys(annotation, key=None):
    if annotation is str:
        yield key
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield from text_keys(field.annotation, name)
    else:
        for part in get_args(annotation):
            yield from text_keys(part, key)


def test_every_text_in_the_sections_that_are_shared_whole_has_been_considered():
    """A new key that names a file, a host or code needs a rule in `shared_config`."""
    sections = [BehaviorSettings, ParameterSettings, EngineSettings]
    sections += [trainer.settings for trainer in TRAINERS.values()]

    assert {key for section in sections for key in text_keys(section)} == {
        *("demo_path", "encoder", "file", "init_path"),
        *("behavior", "name", "trainer_type"),  # only names
    }
