"""The flags of settings: all those of mlagents-learn, and our own."""

import argparse
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from tiltyard.cli.main import parser_of
from tiltyard.settings.assignments import read_assignment
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.overrides import (
    EVERY_BEHAVIOR,
    OLD_FLAGS,
    OVERRIDABLE,
    SET,
    TRACK,
    TRACKERS,
    flag_of,
)
from tiltyard.version import __version__

# Scripts shorten these, so a prefix is looked up here first. Never add one of our flags.
_MLAGENTS_FLAGS = """
    --base-port --capture-frame-rate --debug --deterministic --env --env-args --force --height
    --help --inference --initialize-from --load --max-lifetime-restarts --no-graphics
    --no-graphics-monitor --num-areas --num-envs --quality-level --restarts-rate-limit-n
    --restarts-rate-limit-period-s --results-dir --resume --run-id --seed --target-frame-rate
    --tensorflow --time-scale --timeout-wait --torch --torch-device --train --width
""".split()  # noqa: SIM905
# Then among our own, the oldest first. Flags of a later release get a list of their own.
_FIRST_FLAGS = """
    --attach --backend --cpu --editor-port --image-order --json --learner-scaling --listen
    --max-steps --multi-gpu --num-collectors --num-learners --ray-address --threads --xvfb
""".split()  # noqa: SIM905
_SECOND_FLAGS = """
    --curriculum --docker-target-name --keep-checkpoints --lesson --num-runs --play --sampler
    --save-freq --slow --stop-at-reward --worker-id
""".split()  # noqa: SIM905

_FRAMEWORKS = ("--torch", "--tensorflow")
_HIDDEN_KEYS = ("load_model", "train_model")
_GROUPS = {
    "checkpoint_settings": "the run",
    "env_settings": "the game",
    "engine_settings": "Unity's engine",
    "torch_settings": "computation",
    "distributed_settings": "several learners and machines",
    EVERY_BEHAVIOR: "every behaviour",
    OLD_FLAGS: "older ML-Agents releases",
}


def parse(
    command: str,
    words: Sequence[str],
    add_own_flags: Callable[[argparse.ArgumentParser], object] = lambda parser: None,
) -> argparse.Namespace:
    """A line with the flags of `train`, as its `config`, its `overrides` and its own flags."""
    parser = parser_of(command)
    parser.usage = "%(prog)s [CONFIG] [flags]"
    parser.epilog = "A flag beats the config. A flag may be shortened to any unambiguous prefix."
    parser.add_argument(
        "config", nargs="?", metavar="CONFIG", help="A YAML file, or scene:NAME for a bundled one."
    )
    parser.add_argument("--version", action="version", version=f"tiltyard {__version__}")
    add_own_flags(parser)
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument(
        "--set",
        action="append",
        metavar="KEY=VALUE",
        help="Change any key of the config: hyperparameters.learning_rate=1e-3 for every "
        "behaviour, or behaviors.NAME.max_steps=1e6 for one. May be repeated.",
    )
    parser.add_argument(
        "--track",
        action="append",
        choices=TRACKERS,
        help="Also send the run to Weights & Biases or MLflow. May be repeated.",
    )
    for flag in _FRAMEWORKS:
        parser.add_argument(
            flag, dest="frameworks", action="append_const", const=flag, help=argparse.SUPPRESS
        )
    add_setting_flags(parser, OVERRIDABLE)
    spelled, env_args = _spell_out(list(words))
    typed = vars(parser.parse_args(spelled))
    if env_args is not None:
        typed["env_args"] = env_args
    for flag in typed.pop("frameworks", ()):
        logging.getLogger(__name__).warning("%s has no effect: training always uses PyTorch.", flag)
    overrides = overrides_in(typed)
    if TRACK in typed:
        overrides[TRACK] = typed[TRACK]
    for key, value in map(read_assignment, typed.get(SET, ())):
        overrides.setdefault(SET, {}).pop(key, None)  # so that it takes the later place
        overrides[SET][key] = value
    own = {key: value for key, value in typed.items() if key not in overrides}
    return argparse.Namespace(**own, overrides=overrides)


def overrides_in(typed: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in typed.items() if key in OVERRIDABLE}


def add_setting_flags(parser: argparse.ArgumentParser, keys: Iterable[str]) -> None:
    """A flag for each of these settings. One that is not typed is absent from the result."""
    parser.argument_default = argparse.SUPPRESS  # so that only typed flags beat the file
    groups = {section: parser.add_argument_group(title) for section, title in _GROUPS.items()}
    for key in keys:
        sections, field = OVERRIDABLE[key]
        group = groups[sections[0]] if sections else parser
        if field.annotation is bool:
            text = argparse.SUPPRESS if key in _HIDDEN_KEYS else field.description
            group.add_argument(flag_of(key), dest=key, action="store_true", help=text)
        elif key == "env_args":
            text = f"{field.description} Takes the whole rest of the line."
            group.add_argument(flag_of(key), dest=key, nargs=argparse.REMAINDER, help=text)
        else:
            # Values stay text: the settings read them as they read the file's.
            no_default = (
                field.default is None or key == "base_port" or sections == (EVERY_BEHAVIOR,)
            )
            text = f"{field.description}" + ("" if no_default else f" Default: {field.default}.")
            metavar = (
                "N"
                if field.annotation in (int, float, int | None)
                else key.replace("export_to", "dir").rpartition("_")[2].upper()
            )
            group.add_argument(flag_of(key), dest=key, metavar=metavar, help=text)


def add_game_flags(parser: argparse.ArgumentParser, *other_keys: str) -> None:
    """For the commands that play a game in their own process."""
    parser.allow_abbrev = False  # it would also judge the words after --env-args
    game = [key for key in EnvSettings.model_fields if key != "num_collectors"]
    add_setting_flags(parser, [*game, *EngineSettings.model_fields, *other_keys, "debug"])


def add_encoder_flag(parser: argparse.ArgumentParser) -> None:
    """For the commands that build a network from a checkpoint alone."""
    parser.add_argument(
        "--encoder",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="A checkpoint's own encoder, which is never imported unasked. May be repeated.",
    )


def _spell_out(words: list[str]) -> tuple[list[str], list[str] | None]:
    """Expand the prefixes that newer flags would make ambiguous; split off the player's words."""
    spelled: list[str] = []
    for index, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if flag == "--":
            return spelled + words[index:], None
        for known in accumulate((_MLAGENTS_FLAGS, _FIRST_FLAGS, _SECOND_FLAGS)):
            matches = [name for name in known if name.startswith(flag)]
            if flag.startswith("--") and len(matches) == 1:
                flag = matches[0]
        if flag == "--env-args":
            return spelled, ([value] if equals else []) + words[index + 1 :]
        spelled.append(flag + equals + value)
    return spelled, None


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)
