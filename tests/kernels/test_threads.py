import threading
from contextlib import closing
from types import SimpleNamespace

from tiltyard.kernels import threads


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
