import tracemalloc

import numpy as np
import pytest

from tests.checkpoints.runs import flip, run_folder
from tests.metrics.full_disk import disk_full_at
from tiltyard.checkpoints import replay
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.errors import CheckpointError

ARRAYS = {
    "rows": np.array([(1, [0.5, 2]), (2, [3, 4])], dtype=[("next", "i8"), ("action", "f4", 2)]),
    "obs/0": np.arange(48, dtype=np.uint8).reshape(4, 3, 4)[::2],
    "empty": np.zeros((5, 0), dtype=bool),
    "cursor": np.array(7),
}


@pytest.fixture
def store(tmp_path):
    with run_folder(tmp_path) as folder:
        yield CheckpointStore(folder, "Ball", 5)


def are_equal(loaded, saved):
    return loaded.keys() == saved.keys() and all(
        loaded[name].dtype == array.dtype and np.array_equal(loaded[name], array)
        for name, array in saved.items()
    )


def test_arrays_come_back_as_they_were(store):
    assert store.load_replay() is None

    store.save_replay(ARRAYS)

    assert are_equal(store.load_replay(), ARRAYS)


def test_damage_never_gives_other_numbers(store, tmp_path, caplog):
    store.save_replay(ARRAYS)
    path = tmp_path / "run/Ball/last_replay_buffer.npz"

    for position in range(0, path.stat().st_size, 3):
        flip(path, position)
        loaded = store.load_replay()
        assert loaded is None or are_equal(loaded, ARRAYS)
        flip(path, position)
    caplog.clear()
    path.write_bytes(path.read_bytes()[:-200])

    assert store.load_replay() is None
    assert "The replay buffer starts empty" in caplog.text


def test_another_format_is_not_loaded(store, monkeypatch, caplog):
    with monkeypatch.context() as future:
        future.setattr(replay, "FORMAT_VERSION", 2)
        store.save_replay(ARRAYS)

    assert store.load_replay() is None
    assert "format 2" in caplog.text


def test_a_full_disk_keeps_the_buffer_before(store):
    store.save_replay(ARRAYS)

    with pytest.raises(CheckpointError, match="disk space"), disk_full_at(20_000):
        store.save_replay({"frames": np.zeros(100_000)})

    assert are_equal(store.load_replay(), ARRAYS)


def test_a_large_buffer_is_not_copied(store):
    frames = np.zeros((4000, 3, 84, 84), dtype=np.uint8)
    tracemalloc.start()
    try:
        store.save_replay({"frames": frames})
        saving = tracemalloc.get_traced_memory()[1]
        store.load_replay()
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert saving < 0.5 * frames.nbytes
    assert loading < 1.1 * frames.nbytes
