import ast
import re
from importlib.util import find_spec
from pathlib import Path

import grimp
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
        ("Add --encoder MODULE:NAME.", "Add `encoder='MODULE:NAME'`."),
        ("Add --encoder a.b:make.", "Add `encoder='a.b:make'`."),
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


def test_no_error_that_python_can_reach_names_a_flag_that_it_lacks():
    modules = grimp.build_graph("tiltyard", cache_dir=None).find_upstream_modules("tiltyard")
    raised = []
    for module in modules - {"tiltyard.settings.assignments"}:  # it also reads --set's words
        tree = ast.parse(Path(find_spec(module).origin).read_bytes())
        raises = [node for node in ast.walk(tree) if isinstance(node, ast.Raise)]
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


def test_an_environment_names_arguments():
    with pytest.raises(tiltyard.TiltyardError, match="`width`: give a number"):
        tiltyard.gymnasium_env("scene:ball", width=-5)
    with pytest.raises(tiltyard.TiltyardError, match=r"`env_args` has 'x=1'") as refusal:
        tiltyard.Environment("scene:ball", env_args={"x": 1}).reset()

    assert "flags" not in str(refusal.value)
