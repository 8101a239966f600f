import pytest

from tests.tuning.studies import Studies

pytest.importorskip("optuna")


@pytest.fixture(scope="package")
def _kept_worker():
    from tiltyard.tuning.workers import LocalWorker

    class KeptWorker(LocalWorker):
        def close(self):
            """A new process would take longer to load torch than a test's trials take."""

    worker = KeptWorker()
    yield worker
    LocalWorker.close(worker)


@pytest.fixture
def studies(tmp_path):
    return Studies(tmp_path)


@pytest.fixture
def warm_studies(studies, _kept_worker, monkeypatch):
    """For studies of one job that run to their end."""
    monkeypatch.setattr("tiltyard.tuning.study.LocalWorker", lambda: _kept_worker)
    return studies
