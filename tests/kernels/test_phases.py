from contextlib import closing

import numpy as np
import pytest

from tiltyard.kernels.phases import Phases, next_task, task_done
from tiltyard.kernels.threads import ThreadPool


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_each_task_is_done_once_and_after_the_whole_phase_before_it(cores):
    done, seen = np.zeros((60, 3), int), []

    def work(progress, end, thread):
        while (taken := next_task(progress, end, thread))[0] >= 0:
            seen.append(done[: taken[0]].all())
            done[taken] += 1
            task_done(progress)

    with closing(ThreadPool(cores)) as pool:
        phases = Phases(work, 3, pool)
        phases.finish(20)
        assert done.sum() == done[:20].sum() == 60
        phases.start(60, cores)
        phases.finish(60)

    assert (done == 1).all()
    assert all(seen)


def test_an_error_on_another_thread_reaches_the_caller():
    def work(progress, end, thread):
        next_task(progress, end, thread)
        raise MemoryError(f"on thread {thread}")

    with closing(ThreadPool(2)) as pool:
        phases = Phases(work, 2, pool)
        phases.start(1, 1)

    with pytest.raises(MemoryError, match="on thread 1"):
        phases.finish(1)
