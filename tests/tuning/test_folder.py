"""What a study's folder refuses, keeps and writes."""

import pytest

from tests.tuning.studies import record_of, scored
from tiltyard.checkpoints.run_folder import RunFolder
from tiltyard.errors import CheckpointError
from tiltyard.settings.run import CheckpointSettings
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.record import State
from tiltyard.tuning.report import write_table
from tiltyard.tuning.space import Dimension

FORMAT_1 = """{
 "format_version": 1, "config": {"behaviors": {"Ball": {"max_steps": 100}}}, "seed": 4,
 "trials_wanted": 2, "reruns_wanted": 1, "prunes": true, "games": 100, "behavior": null,
 "opponent": null, "behaviors": {"Ball": {"max_steps": 100}}, "plays_matches": false,
 "search_opponent": 0, "rerun_opponent": 1,
 "space": [{"name": "time_horizon", "choices": [], "low": 8.0, "high": 64.0, "log": true,
            "rounding": "power of two"}],
 "trials": [
  {"number": 0, "values": {"time_horizon": 64}, "state": "failed", "curve": {}, "score": null,
   "seconds": 1.0, "failure": "It failed.", "reruns": {}},
  {"number": 1, "values": {"time_horizon": 16}, "state": "finished", "curve": {"4": [0, 1.0]},
   "score": [0, 2.0], "seconds": 1.0, "failure": null, "reruns": {"0": [0, 1.5]}}]
}"""


@pytest.fixture
def folder(studies):
    with StudyFolder(studies.path) as opened:
        yield opened


def test_the_first_format_opens(folder):
    (folder.path / "study.json").write_text(FORMAT_1)

    record = folder.read()

    assert record.settings_of(record.best).behaviors["Ball"].time_horizon == 16
    assert record.best.fresh_score.value == 1.5


@pytest.mark.parametrize("text", [FORMAT_1[:99], FORMAT_1.replace('version": 1', 'version": 2')])
def test_a_damaged_or_later_record_is_refused_and_not_replaced_unasked(folder, text):
    (folder.path / "study.json").write_text(text)

    with pytest.raises(CheckpointError, match="damaged, or is from a later"):
        folder.read()
    with pytest.raises(CheckpointError, match="--force"):
        folder.make_room(force=False)


def test_a_replaced_study_is_kept_even_if_its_successor_never_starts(folder):
    folder.write(record_of(scored(7)))

    for _ in range(2):
        folder.make_room(force=True)
        folder.write(record_of({"state": State.OPEN}))

    kept = StudyFolder(folder.path / "run_logs" / "replaced_study").read()
    assert kept.best.score.value == 7


def test_a_second_study_is_kept_out(folder):
    with pytest.raises(CheckpointError, match="Another process"), StudyFolder(folder.path):
        pass


def test_a_training_run_is_never_taken_for_a_study(studies, capsys):
    studies.path.mkdir()
    (studies.path / "Ball.onnx").write_text("a model")

    assert studies.tune(None, "--env", "scene:ball", "--force") == 1
    assert "holds a run, not a study" in capsys.readouterr().err


def test_a_study_still_opens_after_a_run_was_trained_under_its_id(studies):
    with StudyFolder(studies.path) as folder:
        folder.write(record_of(scored(7)))
    (studies.path / "Ball.onnx").write_text("a model")

    with StudyFolder(studies.path) as folder:
        assert folder.read().best.score.value == 7
        folder.make_room(force=True)

    assert (studies.path / "Ball.onnx").read_text() == "a model"


def test_text_in_the_table_is_no_formula(folder, studies):
    space = [Dimension(name="init_path", choices=["=1+1", "b"])]
    failed = {"state": State.FAILED, "failure": "@SUM(A1)\nmore", "values": {"init_path": "b"}}

    write_table(folder, record_of(failed, scored(-2, values={"init_path": "=1+1"}), space=space))

    best, last = studies.table
    assert (best["Score"], best["init_path"]) == ("-2.0", "'=1+1")
    assert last["Failure"] == r"'@SUM(A1)\nmore"


@pytest.mark.parametrize("flags", [{}, {"force": True}, {"resume": True}])
def test_no_run_is_trained_in_a_studys_folder(folder, flags):
    folder.write(record_of(scored(7)))
    run = CheckpointSettings(results_dir=str(folder.path.parent), run_id="run", **flags)

    for refused in (RunFolder(run), RunFolder(run.replace(run_id="first"), siblings=[run])):
        with pytest.raises(CheckpointError, match=r"holds a study.*another --run-id"), refused:
            pass
