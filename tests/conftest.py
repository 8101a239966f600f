import logging

import pytest
from hypothesis import settings

from tests.support.builds import make_build

# The same examples on every run, and no time limit: a first call may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def results(tmp_path):
    from tests.support.runs import Results  # imports torch, which most tests do without

    return Results(tmp_path)


@pytest.fixture
def build(tmp_path):
    return str(make_build(tmp_path))


@pytest.fixture(autouse=True)
def _forget_a_commands_logging():
    """A command that ran in this process has set levels, and handlers on streams now closed."""
    yield
    for logger in (logging.getLogger(), logging.getLogger("tiltyard")):
        logger.handlers = [each for each in logger.handlers if "pytest" in type(each).__module__]
    logging.getLogger("tiltyard").setLevel(logging.NOTSET)
