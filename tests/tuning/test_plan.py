"""What a resumed study keeps, and what it refuses."""

import pytest

from tiltyard.errors import SettingsError
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.plan import StudyOptions, open_record, study_settings


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("default_settings: {max_steps: 100}")

    def game_after(config, **flags):
        settings = study_settings(config, flags)
        with StudyFolder(settings.checkpoint_settings.run_folder) as folder:
            folder.write(record := open_record(folder, settings, StudyOptions()))
        return record.settings.env_settings

    return game_after


@pytest.mark.parametrize(
    "game",
    [
        {"env_path": "scene:ball", "env_args": ("agents=2",), "num_envs": 2},
        {"env_path": "gym:Pendulum-v1", "env_args": ("g=5",)},
    ],
)
def test_a_resume_with_a_config_keeps_the_game(plan, game):
    began = plan("config.yaml", **game)

    resumed = plan("config.yaml", resume=True, timeout_wait=5)

    assert resumed.model_dump() == began.model_dump() | {"timeout_wait": 5}


@pytest.mark.parametrize("config", [None, "config.yaml"])
@pytest.mark.parametrize(
    "flag", [{"env_path": "Game"}, {"env_args": ["agents=2"]}, {"time_scale": 1}]
)
def test_a_resume_refuses_another_game(plan, config, flag):
    plan("config.yaml", env_path="scene:ball")

    with pytest.raises(SettingsError, match=f"began with other {next(iter(flag))},"):
        plan(config, resume=True, **flag)


def test_a_build_may_move_but_a_namesake_beside_it_is_another_game(plan, tmp_path):
    for name in ("old/Game.exe", "new/Game.exe", "new/Other.exe"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    plan("config.yaml", env_path="old/Game.exe")

    assert plan(None, resume=True, env_path=str(tmp_path / "old/Game.exe"))
    with pytest.raises(SettingsError, match="other env_path"):
        plan(None, resume=True, env_path="new/Game.exe")
    (tmp_path / "old/Game.exe").unlink()
    with pytest.raises(SettingsError, match="other env_path"):
        plan(None, resume=True, env_path="new/Other.exe")
    assert plan(None, resume=True, env_path="new/Game.exe").env_path == "new/Game.exe"
