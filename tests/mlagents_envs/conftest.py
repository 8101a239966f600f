import contextlib

import pytest

from tests.support.builds import free_port, make_build, read_report
from tiltyard.mlagents_envs.environment import UnityEnvironment
from tiltyard.mlagents_envs.exception import UnityEnvironmentException


class Games:
    """Opens the test player, and closes it after the test."""

    def __init__(self, folder):
        self._folder, self.opened = folder, []

    def open(self, player="", **options):
        arguments = [*player.split(), "--report", str(self._folder / "report.jsonl")]
        options.setdefault("base_port", free_port() - options.get("worker_id", 0))
        env = UnityEnvironment(make_build(self._folder), additional_args=arguments, **options)
        self.opened.append(env)
        return env

    def report(self, event):
        return read_report(self._folder / "report.jsonl", event)


@pytest.fixture
def games(tmp_path):
    games = Games(tmp_path)
    yield games
    for env in games.opened:
        with contextlib.suppress(UnityEnvironmentException):  # the test has closed it
            env.close()
