"""Running a test on a machine that has only loopback, for libraries that would call outward."""

import functools
import os
import subprocess
import sys

from tests.support.builds import ROOT
from tests.support.cluster import machines

_INSIDE = "TILTYARD_TEST_IS_CONFINED"
_QUIET = ("WANDB_ERROR_REPORTING=false", "MLFLOW_DISABLE_TELEMETRY=true", "DO_NOT_TRACK=true")


def confined(test):
    """The test runs in a pytest of its own, without the accounts of whoever runs it."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(_INSIDE):
            return test(**fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "MLFLOW_"))}
        command = [sys.executable, "-m", "pytest", "-m", "", "-p", "no:cacheprovider"]
        command += ["--basetemp", fixtures["tmp_path"] / "inside", ROOT / name]
        with machines(1) as (machine,):
            done = subprocess.run(
                [*machine.prefix, f"{_INSIDE}=1", *_QUIET, *command],
                env=variables,
                capture_output=True,
                text=True,
                timeout=600,
            )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "1 passed" in done.stdout
        return None

    return run
