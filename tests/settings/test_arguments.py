import ast
import re
from pathlib import Path

import pytest

import tiltyard
from tiltyard.settings.arguments import in_python


@pytest.mark.parametrize(
    ("command", "python"),
    [
        (
            "Add --resume, or choose another --run-id.",
            "Add `resume=True`, or choose another `run_id`.",
        ),
        ("Use --backend auto, or --cpu.", "Use `backend='auto'`, or `cpu=True`."),
        ("Try --env BUILD --num-envs 4.", "Try `env='BUILD'` `num_envs=4`."),
        ("Write --env gym:MODULE:A-v1.", "Write `env='gym:MODULE:A-v1'`."),
        ("Give --listen an address (--xvfb).", "Give `listen` an address (`xvfb=True`)."),
        ("It failed. Add --debug for the traceback.", "It failed."),
        ("Mend its code; --debug shows where.", "Mend its code."),
    ],
)
def test_a_flag_becomes_its_argument(command, python):
    assert in_python(command) == in_python(python) == python


@pytest.mark.parametrize(
    "message",
    [
        "Start it with --mlagents-port 5005.",
        "Run `tiltyard train --resume`.",
        "The word 'a --seed' is wrong.",
        r"C:\a\--force and b--force and --seed=3 are the user's.",
    ],
)
def test_commands_and_the_users_own_words_stay(message):
    assert in_python(message) == message


def test_no_error_beneath_the_commands_names_a_flag_that_python_lacks():
    root, raised = Path(tiltyard.__file__).parent, []
    of_commands = ("cli", "bench", "tuning", "hub", "assignments.py")
    for file in root.rglob("*.py"):
        if set(file.relative_to(root).parts).isdisjoint(of_commands):
            raises = [n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.Raise)]
            texts = [n.value for r in raises for n in ast.walk(r) if isinstance(n, ast.Constant)]
            raised += [text for text in texts if re.search(r"--[a-z]", str(text))]

    left = [re.sub(r"`.*?`|--mlagents-port", "", in_python(text)) for text in raised]

    assert len(raised) > 30
    assert [text for text in left if re.search(r"--[a-z]", text)] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_envs": 0}, "The call has 1 problem:\n  `num_envs`: give a number above 0"),
        ({"overrides": {"max_step": 1}}, r"overrides\['max_step'\]: unknown key; did you mean"),
        ({"resume": True}, "Check `run_id` and `results_dir`, or leave out `resume=True`"),
    ],
)
def test_training_names_arguments(flags, message, tmp_path):
    with pytest.raises(tiltyard.TiltyardError, match=message):
        tiltyard.train(env="scene:ball", results_dir=tmp_path, **flags)
