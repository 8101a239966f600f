"""The best model, stopping at a reward, several seeds, and users' own writers."""

import pytest
import yaml

from tests.support.runs import config
from tiltyard.checkpoints.checkpoint import read_newest
from tiltyard.errors import CheckpointError, SettingsError

WRITERS = """
class Lines:
    def __init__(self, folder):
        self.file = (folder / "lines.txt").open("w")

    def write(self, summary):
        print(summary.behavior, summary.step, file=self.file)

    def close(self):
        self.file.close()


class Broken:
    def __init__(self, folder):
        pass

    def write(self, summary):
        raise ConnectionError("the service is down")
"""


def test_the_best_model_outlasts_a_worse_one_and_a_resume(results):
    results.train(config({"max_steps": 3000}))
    best = (results.path / "Ball-best.onnx").read_bytes()

    results.train(config(environment_parameters={"gravity": 500}), resume=True, max_steps=5000)

    assert (results.path / "Ball-best.onnx").read_bytes() == best
    assert (results.path / "Ball.onnx").read_bytes() != best


def test_training_stops_at_a_reward_but_only_in_the_last_lesson(results):
    criteria = {"behavior": "Ball", "measure": "progress", "threshold": 0.1}
    lessons = [
        {"name": "first", "value": 500, "completion_criteria": criteria},
        {"name": "last", "value": 500},
    ]
    parameters = {"gravity": {"curriculum": lessons}}
    source = config({"max_steps": 30000}, environment_parameters=parameters)

    results.train(source, stop_at_reward=-5)

    assert 3000 < results.checkpoint().step < 6000


def test_several_seeds_get_a_folder_each_and_a_used_one_is_refused_first(results):
    results.train(config({"max_steps": 100}), run_id="run-1")
    with pytest.raises(CheckpointError, match="run-1 holds an earlier run"):
        results.train(config(), num_runs=2)
    assert not (results.directory / "run-0").exists()

    results.train(config({"max_steps": 100}), num_runs=2, force=True)
    results.train(config({"max_steps": 300}), num_runs=3, resume=True)

    folders = [results.directory / f"run-{number}" for number in range(3)]
    saved = [yaml.safe_load((folder / "configuration.yaml").read_text()) for folder in folders]
    assert [each["env_settings"]["seed"] for each in saved] == [1, 2, 3]
    assert all(read_newest(folder / "Ball").step > 300 for folder in folders)


def test_writers_come_by_import_path_or_entry_point_and_may_fail(
    results, tmp_path, monkeypatch, caplog
):
    (tmp_path / "my_writers.py").write_text(WRITERS)
    package = tmp_path / "my_writers-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my-writers\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[tiltyard.stats_writers]\nlines = my_writers:Lines\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    results.train(config({"max_steps": 1000}, stats_writers=["my_writers:Broken", "lines"]))

    assert (results.path / "lines.txt").read_text().splitlines() == ["Ball 500", "Ball 1000"]
    assert caplog.text.count("the service is down") == 1


@pytest.mark.parametrize("name", ["absent", "absent:Writer", "json:absent", "a b:c"])
def test_a_writer_that_is_not_there_is_refused_before_anything_starts(results, name):
    with pytest.raises(SettingsError, match="stats_writers"):
        results.train(config(stats_writers=[name]))

    assert not results.path.exists()
