import contextlib

import pytest

from tests.support.builds import make_build, read_report


class Games:
    """Opens the test player with any of the wrappers, and closes it after the test."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack

    def open(self, wrapper, player="", **options):
        arguments = [*player.split(), "--report", self._folder / "report.jsonl"]
        env = wrapper(make_build(self._folder), env_args=arguments, **options)
        self._stack.callback(env.close)
        return env

    def report(self, event):
        return read_report(self._folder / "report.jsonl", event)


@pytest.fixture
def games(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Games(tmp_path, stack)
