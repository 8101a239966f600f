"""Starting and ending a run's senders. The trainer never imports a service's library."""

import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic

import psutil

from tiltyard.checkpoints import layout
from tiltyard.plugins import require_installed
from tiltyard.settings.overrides import TRACKERS
from tiltyard.settings.run import CheckpointSettings, RunSettings

logger = logging.getLogger(__name__)

# At the end of a run, in seconds. The first counts from the start of the call that is stuck.
PATIENCE = 20.0
LONGEST_WAIT = 60.0
_QUIET_WAIT = 3.0


class Senders:
    def __init__(self, settings: RunSettings) -> None:
        self._options = options = settings.checkpoint_settings
        asked = [name for name in TRACKERS if name in settings.stats_writers]
        self._unstarted = [] if options.inference else asked
        self._senders: list[_SenderProcess] = []
        for service in self._unstarted:
            require_installed(service, service, f"--track {service}")

    def start(self) -> None:
        """Once the folder holds this run, and no longer one that --force replaces."""
        while self._unstarted:
            service = self._unstarted.pop()
            try:
                self._senders.append(_SenderProcess(service, self._options))
            except OSError as error:
                logger.warning("Cannot send to %s (%s). Training goes on.", service, error)

    def close(self, should_stop: Callable[[], bool]) -> None:
        """A stop that is asked for during the wait ends it."""
        senders, self._senders = self._senders, []
        started, was_stopped, has_told = monotonic(), should_stop(), False
        with ExitStack() as stack:
            for sender in senders:
                stack.callback(sender.end)
                sender.ask_to_finish()
            for sender in senders:
                while sender.is_at_work() and monotonic() - started < LONGEST_WAIT:
                    if should_stop() and not was_stopped:
                        return
                    if not has_told and monotonic() - started > _QUIET_WAIT:
                        logger.info("The run is saved. Waiting for %s.", sender.service)
                        has_told = True


class _SenderProcess:
    def __init__(self, service: str, options: CheckpointSettings) -> None:
        self.service = service
        self._log = options.run_folder / layout.TRACKERS / f"{service}.log"
        self._log.parent.mkdir(exist_ok=True)
        start = "resume" if options.resume else "new"
        # Not multiprocessing, which would run the user's script again. -P hides the current folder.
        command = [sys.executable, "-P", "-m", f"{__package__}.sender"]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [*command, service, str(options.run_folder.absolute()), options.run_id, start],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Out of reach of Ctrl-C, so that it can send the model that is saved then.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        self._heard_at = monotonic()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def ask_to_finish(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(b"\n")

    def is_at_work(self) -> bool:
        """It waits a moment for the end."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        return self._process.poll() is None and monotonic() - self._heard_at < PATIENCE

    def end(self) -> None:
        assert self._process.stdin
        if self._process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            self._process.kill()
        self._process.stdin.close()
        self._listener.join(1)
        if self._process.wait():
            logger.warning(
                "%s did not get all of this run. Nothing is lost: --resume sends the rest. "
                "Its log is %s.",
                self.service,
                self._log,
            )

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._heard_at = monotonic()
                level, _, message = line.decode(errors="replace").strip().partition(" ")
                if level.isdecimal():
                    logger.log(int(level), "%s", message)
