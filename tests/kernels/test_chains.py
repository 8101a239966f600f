from contextlib import closing
from functools import partial
from threading import Event

import pytest

from tiltyard.kernels.chains import Chains
from tiltyard.kernels.threads import ThreadPool


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_each_task_is_done_once_in_its_chains_order_and_in_its_own_round(cores):
    done = []

    def rounds():
        for number in range(30):
            assert len(done) == 6 * number
            yield [[partial(done.append, (number, c, t)) for t in range(3)] for c in range(2)]

    with closing(ThreadPool(cores)) as pool:
        chains = Chains(pool)
        chains.take(rounds())
        chains.finish(10)
        assert len(done) == 60
        chains.start()
        chains.finish(30)

    for chain in range(2):
        own = [(number, task) for number, index, task in done if index == chain]
        assert own == [divmod(place, 3) for place in range(90)]


def test_another_thread_goes_on_by_itself_and_its_error_reaches_the_caller():
    reached = Event()

    def fail():
        reached.set()
        raise MemoryError("in the second round")

    with closing(ThreadPool(2)) as pool:
        chains = Chains(pool)
        chains.take(iter([[[lambda: None], [lambda: None]], [[fail]]]))
        chains.start()
        assert reached.wait(60)

        with pytest.raises(MemoryError, match="second round"):
            chains.finish(2)
