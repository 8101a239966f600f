import pytest

from tests.checkpoints.runs import flip, run_folder, train, write_ml_agents_checkpoint
from tiltyard.checkpoints.initial import check_initial_sources, initial_checkpoint
from tiltyard.errors import CheckpointError
from tiltyard.settings.run import RunSettings


def settings_for(results, behaviors=None, **keys):
    return RunSettings(
        default_settings={},
        behaviors=behaviors or {},
        checkpoint_settings={"results_dir": str(results), "run_id": "run", **keys},
    )


def origin(settings):
    """The step that the initial weights were saved at."""
    check_initial_sources(settings)
    checkpoint = initial_checkpoint(settings, "Ball")
    assert (checkpoint.step, checkpoint.lessons) == (0, {})
    return checkpoint.state["weights"][0].item()


def test_without_a_source_there_is_nothing_to_load(tmp_path):
    assert initial_checkpoint(settings_for(tmp_path), "Ball") is None


def test_a_behavior_covered_only_by_defaults_is_initialized_too(tmp_path, caplog):
    train(tmp_path, 100, 200, run_id="old")
    settings = settings_for(tmp_path, initialize_from="old")

    assert origin(settings) == 200
    assert initial_checkpoint(settings, "Newcomer") is None
    assert "'Newcomer' starts untrained" in caplog.text


def test_init_path_is_a_bare_name_in_the_source_or_a_path_by_itself(tmp_path):
    old = train(tmp_path, 100, 200, run_id="old")
    bare = {"Ball": {"init_path": "Ball-100.pt"}}
    whole = {"Ball": {"init_path": str(old / "Ball/Ball-100.pt")}}

    assert origin(settings_for(tmp_path, bare, initialize_from="old")) == 100
    assert origin(settings_for(tmp_path, whole)) == 100


def test_a_run_can_start_from_the_one_that_it_replaces(tmp_path):
    train(tmp_path, 100)
    settings = settings_for(tmp_path, {"Ball": {}}, initialize_from="run", force=True)
    check_initial_sources(settings)

    with run_folder(tmp_path, force=True):
        assert origin(settings) == 100


def test_a_damaged_source_falls_back_unless_the_file_was_named(tmp_path):
    latest = train(tmp_path, 100, run_id="old") / "Ball/checkpoint.pt"
    flip(latest, 500)

    assert origin(settings_for(tmp_path, initialize_from="old")) == 100
    with pytest.raises(CheckpointError, match="damaged"):
        check_initial_sources(settings_for(tmp_path, {"Ball": {"init_path": str(latest)}}))


@pytest.mark.parametrize(
    ("behaviors", "source", "message"),
    [
        ({}, "typo", "no checkpoint in it"),
        ({"Cube": {}}, "old", "only for 'Ball'"),
        ({"Ball": {"init_path": "Ball-7.pt"}}, "old", "no such file"),
        ({}, "theirs", "mlagents-learn"),
    ],
)
def test_an_unusable_source_is_refused_early(tmp_path, behaviors, source, message):
    train(tmp_path, 100, run_id="old")
    write_ml_agents_checkpoint(tmp_path / "theirs")

    with pytest.raises(CheckpointError, match=message):
        check_initial_sources(settings_for(tmp_path, behaviors, initialize_from=source))


def test_a_resume_does_not_need_its_old_source(tmp_path):
    behaviors = {"Ball": {"init_path": str(tmp_path / "gone.pt")}}

    check_initial_sources(settings_for(tmp_path, behaviors, resume=True))
    with pytest.raises(CheckpointError, match="no such file"):
        check_initial_sources(settings_for(tmp_path, behaviors))
