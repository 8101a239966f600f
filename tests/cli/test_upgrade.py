import pytest
import yaml

from tiltyard.cli.main import main
from tiltyard.settings.load import load_settings

FILES = {
    "old.yaml": "default: {trainer: ppo, max_steps: 5e4, beta: 0.01}\nBäll: {normalize: true}",
    "lessons.yaml": "Bäll: {thresholds: [3], parameters: {size: [1, 2]}}",
    "sampler.yaml": "resampling-interval: 50\nmass: {sampler-type: uniform, max_value: 4}",
}


@pytest.fixture(autouse=True)
def _old_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tiltyard.cli.upgrade.warn_on_stderr", lambda debug: None)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")


def test_the_new_file_means_what_the_old_ones_did_and_needs_no_notice(tmp_path, caplog):
    flags = {"curriculum": "lessons.yaml", "sampler": "sampler.yaml"}
    old = load_settings(tmp_path / "old.yaml", flags)

    status = main(["upgrade", "old.yaml", *(f"--{k}={v}" for k, v in flags.items()), "-o", "a/new"])

    caplog.clear()
    assert (status, load_settings(tmp_path / "a/new", {}), caplog.messages) == (0, old, [])
    written = yaml.safe_load((tmp_path / "a/new").read_bytes())
    assert written["behaviors"] == {
        "Bäll": {"trainer_type": "ppo", "network_settings": {"normalize": True}}
    }
    assert written["environment_parameters"]["mass"] == {
        "sampler_type": "uniform",
        "sampler_parameters": {"max_value": 4},
        "resampling_interval": 50,
    }


def test_without_an_output_it_prints(capsys):
    assert main(["upgrade", "old.yaml"]) == 0

    assert yaml.safe_load(capsys.readouterr().out)["default_settings"]["max_steps"] == 50000


def test_an_existing_file_is_replaced_only_by_force(tmp_path, capsys):
    assert main(["upgrade", "old.yaml", "-o", "old.yaml"]) == 1
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "old.yaml").read_text(encoding="utf-8") == FILES["old.yaml"]

    assert main(["upgrade", "old.yaml", "-o", "old.yaml", "--force"]) == 0
    assert "behaviors" in yaml.safe_load((tmp_path / "old.yaml").read_bytes())


@pytest.mark.parametrize("output", [".", "old.yaml/new.yaml"])
def test_an_impossible_output_gets_a_message(output, capsys):
    assert main(["upgrade", "old.yaml", "-o", output]) == 1

    assert capsys.readouterr().err.startswith("Error: ")
