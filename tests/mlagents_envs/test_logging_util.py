import subprocess
import sys


def test_one_level_holds_for_earlier_and_later_loggers():
    script = """
from tiltyard.mlagents_envs.logging_util import INFO, get_logger, set_log_level
early = get_logger("early")
early.info("hidden")
set_log_level(INFO)
early.info("one")
get_logger("late").info("two")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)

    assert printed.splitlines() == ["[INFO] one", "[INFO] two"]
