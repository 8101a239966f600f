import shutil
import socket
from pathlib import Path

import pytest

from tests.support.hub import TOKEN, Hub
from tiltyard.cli.main import main

STORED = Path(__file__).parents[1] / "checkpoints" / "format_1"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The real client, logged in to a mock. It reaches no other host, nor the user's files."""
    from huggingface_hub import close_session, constants

    look_up, strangers = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **keywords):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(f"{host} is not the mock")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    with Hub() as hub:
        # The client has read its environment variables into these on import.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,  # it has its own network code, which the guard cannot see
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_CACHE": str(tmp_path / "client" / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "client" / "token"),
            "HF_STORED_TOKENS_PATH": str(tmp_path / "client" / "tokens"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub
        close_session()
    assert strangers == []


@pytest.fixture
def tiltyard(capsys):
    """Run a command, and return all that it printed."""

    def command(*words, status=0):
        capsys.readouterr()
        ended = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert ended == status, printed.err
        return printed.out + printed.err

    return command


@pytest.fixture
def run(tmp_path):
    """A whole run of scene:ball, as results/first."""
    return Path(shutil.copytree(STORED / "ppo", tmp_path / "results" / "first"))
