from contextlib import closing
from dataclasses import replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from tiltyard.launch.shared_game import SharedGame
from tiltyard.settings.game import EngineSettings, EnvSettings


def test_only_a_client_with_the_key_is_served_and_no_port_is_opened(tmp_path):
    env = EnvSettings(env_path="scene:ball")
    with closing(SharedGame(env, EngineSettings(), 0, tmp_path)) as game:
        address = game.address
        assert isinstance(address.address, str)  # a port would come as a pair with its host
        assert repr(address.key) not in repr(address)

        with pytest.raises(AuthenticationError):
            replace(address, key=b"another").open({})
        with Client(address.address) as keyless:
            keyless.recv_bytes()  # the challenge
            keyless.send(("begin", {}))
            assert keyless.recv_bytes() == b"#FAILURE#"

        with closing(address.open({})) as pool:
            assert pool.receive(1)
