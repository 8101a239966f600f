import pytest

from tiltyard.cli.flags import parse


def typed(*words):
    return parse("train", words).overrides


def test_only_typed_flags_override_the_file():
    arguments = parse("train", ["--force", "ball.yaml", "--seed", "-1", "--env=My Game"])

    assert arguments.config == "ball.yaml"
    assert arguments.overrides == {"force": True, "seed": "-1", "env_path": "My Game"}


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("--run=1", "run_id"),
        ("--b=1", "base_port"),
        ("--ba=1", "base_port"),
        ("--m=1", "max_lifetime_restarts"),
        ("--max-=1", "max_lifetime_restarts"),
        ("--num-e=1", "num_envs"),
        ("--l", "load_model"),
        ("--tr", "train_model"),
        ("--torch-=1", "device"),
        ("--no-graphics", "no_graphics"),
        ("--max-s=1", "max_steps"),
        ("--li=1", "listen"),
    ],
)
def test_a_prefix_means_the_mlagents_flag_before_one_of_ours(word, key):
    assert list(typed(word)) == [key]


def test_an_ambiguous_prefix_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        typed("--num", "2")

    assert "--num-areas" in capsys.readouterr().err


@pytest.mark.parametrize("start", [["--env-args", "--b"], ["--env-a", "--b"], ["--env-args=--b"]])
def test_env_args_takes_the_rest_of_the_line_untouched(start):
    assert typed("--force", *start, "--", "--slow", "-h") == {
        "force": True,
        "env_args": ["--b", "--", "--slow", "-h"],
    }


@pytest.mark.parametrize(
    ("word", "today"), [("--slow", "--time-scale=1"), ("--save-freq=5", "checkpoint_interval")]
)
def test_a_flag_of_older_releases_names_todays_form(word, today, capsys):
    with pytest.raises(SystemExit, match="2"):
        typed(word)

    assert today in capsys.readouterr().err


def test_the_framework_flags_only_warn(caplog):
    assert typed("--torch", "--tensorflow") == {}
    assert len(caplog.records) == 2


def test_our_own_flags_reach_their_settings():
    line = "train --editor-port 6000 --num-collectors 2 --listen 127.0.0.1 --attach 3 --xvfb"
    settings = parse(
        "train", [*line.split()[1:], "--image-order=HWC", "--backend=torch"]
    ).settings()

    env = settings.env_settings
    assert (env.editor_port, env.num_collectors, env.attach) == (6000, 2, 3)
    assert (env.listen, env.xvfb, env.image_order) == ("127.0.0.1", True, "hwc")
    assert settings.torch_settings.backend == "torch"


@pytest.mark.parametrize(
    ("line", "trainer", "game"),
    [
        ("--env scene:ball", "ppo", "scene:ball"),
        ("scene:ball-sac", "sac", "scene:ball"),
        ("--env scene:ball-sac", "sac", "scene:ball"),
        ("scene:ball-sac --env Build", "sac", "Build"),
    ],
)
def test_a_scene_and_its_bundled_config_imply_each_other(line, trainer, game):
    settings = parse("train", line.split()).settings()

    [behavior] = settings.behaviors_by_place.values()
    assert (behavior.trainer_type, settings.env_settings.env_path) == (trainer, game)
