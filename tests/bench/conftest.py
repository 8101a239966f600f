import logging

import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """The command also sets up logging, which other tests must not inherit."""
    monkeypatch.chdir(tmp_path)
    loggers = [logging.getLogger(), logging.getLogger("tiltyard")]
    before = [(list(each.handlers), each.level) for each in loggers]
    yield
    for logger, (handlers, level) in zip(loggers, before, strict=True):
        logger.handlers = handlers
        logger.setLevel(level)
