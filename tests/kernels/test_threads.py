import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from tiltyard.kernels import threads

LATE_BLAS = """
import os, numpy
from threadpoolctl import threadpool_info, threadpool_limits
from tiltyard.kernels.threads import one_blas_thread
counts = lambda: {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
threadpool_limits(2)
before = dict(os.environ)
with one_blas_thread():
    import scipy.linalg.cython_blas
    print(counts())
print(counts(), os.environ == before)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="its BLAS is Accelerate")
def test_a_blas_that_loads_late_has_one_thread_too_and_is_set_free_with_the_others():
    output = subprocess.check_output([sys.executable, "-c", LATE_BLAS], text=True)

    assert output.splitlines() == ["{1}", "{2} True"]


def test_on_macos_every_thread_keeps_accelerate_to_one_thread(monkeypatch):
    own = threading.local()
    accelerate = SimpleNamespace(BLASSetThreading=lambda mode: setattr(own, "is_single", mode))
    monkeypatch.setattr(threads, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(threads, "ctypes", SimpleNamespace(CDLL=lambda _: accelerate))

    together = threading.Barrier(2)

    def is_single():
        together.wait()
        return own.is_single

    with threads.one_blas_thread(), closing(threads.ThreadPool(2)) as both:
        assert both.run([is_single] * 2, multiply_adds=10**9) == [1, 1]

    assert own.is_single == 0


def test_tasks_do_not_wait_for_a_thread_that_is_busy():
    free = threading.Event()
    with closing(threads.ThreadPool(2)) as pool:
        pool.start(free.wait)

        assert pool.run([lambda: 1, lambda: 2, lambda: 3], multiply_adds=10**9) == [1, 2, 3]
        free.set()
