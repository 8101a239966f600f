"""A virtual display, so that cameras render on a server that has no screen."""

import contextlib
import shutil
import subprocess
import tempfile
import threading

from tiltyard.errors import GameError
from tiltyard.unity.tether import Tethered


class VirtualDisplay:
    def __init__(self, width: int, height: int, timeout: float) -> None:
        program = shutil.which("Xvfb")
        if program is None:
            raise GameError(
                "--xvfb needs the Linux program Xvfb, which is not on the PATH. "
                "Install it (on Debian and Ubuntu: apt install xvfb), or leave out --xvfb."
            )
        screen = f"{max(width, 640)}x{max(height, 480)}x24"
        # Xvfb picks a free display, and prints its number once it is ready.
        command = [program, "-displayfd", "1", "-screen", "0", screen, "-nolisten", "tcp"]
        with tempfile.TemporaryFile() as complaints:
            self._xvfb = Tethered(
                [*command, "-noreset"],  # a reset would turn away a player that is restarting
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=complaints,
            )
            number = self._first_line(timeout)
            if not number.isdigit():
                self.close()
                complaints.seek(0)
                said = complaints.read()[-1000:].decode(errors="replace").strip()
                raise GameError(f"Xvfb gave no display for --xvfb. It said: {said or 'nothing'}")
        self.name = f":{number}"

    def close(self) -> None:
        process = self._xvfb.process
        process.terminate()  # lets it remove its socket
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        self._xvfb.kill()
        process.communicate()

    def _first_line(self, timeout: float) -> str:
        output = self._xvfb.process.stdout
        assert output is not None
        patience = threading.Timer(timeout, self._xvfb.kill)
        patience.start()
        try:
            return str(output.readline().decode(errors="replace").strip())
        finally:
            patience.cancel()
