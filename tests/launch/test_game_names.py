import logging

from tests.support.runs import config


def test_a_behaviours_name_stays_inside_the_run_folder_and_on_one_line(results, build, caplog):
    name = "../../out\x1b[2J\nforged"
    before = set(results.directory.iterdir())

    with caplog.at_level(logging.INFO, "tiltyard"):
        results.train(config({"max_steps": 600}), build, env_args=["--behavior", name])

    assert set(results.directory.iterdir()) - before == {results.path}
    assert results.models() == ["..%2F..%2Fout%1B[2J%0Aforged"]
    assert r"Connected new brain: ../../out\x1b[2J\nforged?team=0" in caplog.messages
    assert not [line for line in caplog.messages if "\x1b" in line or "\nforged" in line]
