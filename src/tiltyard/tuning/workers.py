"""A process that runs one trial after another, so that it loads torch and the kernels once."""

import gc
import logging
import logging.handlers
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from tiltyard.launch.collector_process import Pipe, end_with_parent, ignore_the_keyboard
from tiltyard.tuning.trial import Job, Message, Outcome, run_trial

Deliver = Callable[[Message], None]


class Worker(Protocol):
    def start(self, job: Job, deliver: Deliver) -> None:
        """Its messages come from another thread. The last is an `Outcome`, however it ends."""

    def answer(self, goes_on: bool) -> None:
        """Each `Report` needs one."""

    def close(self) -> None:
        """End it at once, with its trial and its games."""


class LocalWorker:
    def __init__(self) -> None:
        self._reader: threading.Thread | None = None
        self._spawn()

    def start(self, job: Job, deliver: Deliver) -> None:
        if not self._process.is_alive():
            self.close()
            self._spawn()
        self._reader = threading.Thread(target=self._run, args=(job, deliver), daemon=True)
        self._reader.start()

    def answer(self, goes_on: bool) -> None:
        with suppress(OSError):  # the reader tells of its death
            self._pipe.send(goes_on)

    def close(self) -> None:
        self._process.kill()
        if self._reader:
            self._reader.join()
        self._process.join()
        self._pipe.close()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        # Not a daemon, which could start no collectors.
        self._process = context.Process(target=_work, args=(theirs,), name="trial")
        self._process.start()
        theirs.close()

    def _run(self, job: Job, deliver: Deliver) -> None:
        try:
            self._pipe.send(job)
            while not isinstance(message := self._pipe.recv(), Outcome):
                deliver(message)
        except (EOFError, OSError):
            self._process.join()
            message = Outcome(
                failure=f"Its process ended with status {self._process.exitcode}. If the machine "
                "ran out of memory, lower --jobs."
            )
        deliver(message)


class _WarningSender(logging.handlers.QueueHandler):
    def __init__(self, pipe: Pipe) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._pipe = pipe

    def enqueue(self, record: logging.LogRecord) -> None:
        if threading.current_thread() is threading.main_thread():  # the pipe has no lock
            self._pipe.send(record)


def _work(pipe: Pipe) -> None:
    ignore_the_keyboard()
    end_with_parent(grace=0)  # it has nothing to save, and must not write into a resumed study
    sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    logger = logging.getLogger("tiltyard")
    logger.addHandler(_WarningSender(pipe))
    import tiltyard.runtime.coordinator  # noqa: F401  slow, so it is done while waiting for a job

    with suppress(EOFError, OSError):
        while True:
            job: Job = pipe.recv()
            logger.setLevel(logging.DEBUG if job.settings.debug else logging.INFO)  # for train.log
            pipe.send(run_trial(job, pipe))
            gc.collect()
