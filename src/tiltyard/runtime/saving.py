"""When a run is saved. A failure must not end it: the weights in memory would go with it."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from time import monotonic

from tiltyard.errors import CheckpointError
from tiltyard.runtime.course import Course
from tiltyard.runtime.run import Run

logger = logging.getLogger(__name__)

SAVE_SECONDS = 300.0


class Saving:
    def __init__(self, run: Run, courses: Collection[Course]) -> None:
        self.has_unsaved_work = False
        self.is_updating = False  # it stays set if an update fails
        self._run = run
        self._courses = courses
        self._saved_at = monotonic()

    def whatever_is_due(self) -> None:
        if any(course.checkpoint_is_due for course in self._courses):
            self._save(lambda course: course.save(with_model=course.checkpoint_is_due))
        self._save_if_older_than(SAVE_SECONDS)

    def within_an_update(self) -> None:
        self._save_if_older_than(1.5 * SAVE_SECONDS)  # a save between updates is the better one

    def at_a_new_lesson(self) -> None:
        """Its scores do not compare with those of the last."""
        self._resumably()
        self._run.folder.status.forget_best_rewards()
        with _surviving_failure():
            self._run.folder.status.write()

    def _resumably(self) -> None:
        self._save(lambda course: course.save(with_model=False))

    def with_final_models(self) -> None:
        self._save(lambda course: course.save(with_model=True, final=True))

    def keep_best_models(self) -> None:
        with _surviving_failure():
            for course in self._courses:
                course.keep_if_best()

    def at_the_end(self) -> None:
        """Save every behaviour, even if one cannot be saved, and only then fail."""
        self.keep_best_models()
        failures = []
        for course in self._courses:
            try:
                course.save(with_model=True, final=True)
            except CheckpointError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        self._save_the_rest()

    def _save_if_older_than(self, seconds: float) -> None:
        if self.has_unsaved_work and monotonic() - self._saved_at > seconds:
            self._resumably()

    def _save(self, save: Callable[[Course], None]) -> None:
        self._saved_at = monotonic()
        with _surviving_failure():
            for course in self._courses:
                save(course)
            self._save_the_rest()

    def _save_the_rest(self) -> None:
        self._run.folder.write_timers(self._run.timers.tree())
        if not (self.is_updating and self._run.followers):  # those cannot answer in an update
            for course in self._courses:
                course.save_replay()
        self.has_unsaved_work = self.is_updating


@contextmanager
def _surviving_failure() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        logger.warning("%s Training goes on, and the next save will try again.", error)
