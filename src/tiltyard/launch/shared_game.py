"""One game for several runs in turn, since the Editor stops playing when its pool is closed."""

import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from tiltyard.envs.pool import EnvPool, idle_actions, open_pool
from tiltyard.launch.collector_process import Pipe
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue
from tiltyard.specs import Actions, BehaviorKey, EnvRestart, EnvStep

_LONGEST_WAIT = 0.2  # seconds, so that a thread that waits for the game notices a close


@dataclass(frozen=True)
class GameAddress:
    """A Unix socket or a named pipe. Neither end unpickles before the other has proved the key."""

    address: Any
    key: bytes = field(repr=False)

    def open(self, parameters: Mapping[str, ParameterValue]) -> EnvPool:
        """All episodes start afresh. The pool that was opened before must have been closed."""
        return _RemotePool(Client(self.address, authkey=self.key), parameters)


class SharedGame:
    """It holds the real pool, which opens for the first client, and serves it from a thread."""

    def __init__(self, env: EnvSettings, engine: EngineSettings, seed: int, log_dir: Path) -> None:
        self._open_pool = partial(open_pool, env, engine, range(env.environments), seed, log_dir)
        self._pool: EnvPool | None = None
        self._unanswered: dict[int, EnvStep] = {}
        self._playing: set[int] = set()  # environments that have stepped since their restart
        self._stale: set[int] = set()  # those whose episodes are still an earlier client's
        self._is_closed = False
        self._using_pool = threading.Lock()
        key = secrets.token_bytes(32)
        self._listener = Listener(authkey=key)
        self.address = GameAddress(self._listener.address, key)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self._using_pool:
            self._is_closed = True
            self._listener.close()
            if self._pool:
                self._pool.close()

    def _accept(self) -> None:
        while not self._is_closed:
            with suppress(OSError, EOFError, AuthenticationError), self._listener.accept() as pipe:
                self._serve(pipe)

    def _serve(self, pipe: Pipe) -> None:
        while True:
            method, *arguments = pipe.recv()
            with self._using_pool:
                if self._is_closed:
                    return
                try:
                    answer = self._call(method, arguments)
                except Exception as error:
                    answer = error
            pipe.send(answer)

    def _call(self, method: str, arguments: list[Any]) -> object:
        if method == "begin":
            self._begin(*arguments)
            return None
        assert self._pool
        if method == "receive":
            return self._receive(self._pool, *arguments)
        if method == "reply":
            del self._unanswered[arguments[0]]
        return getattr(self._pool, method)(*arguments)

    def _begin(self, parameters: Mapping[str, ParameterValue]) -> None:
        if self._pool is None:
            self._pool = self._open_pool(parameters)
            return
        self._pool.set_parameters(parameters)
        self._pool.reset()
        self._stale = set(self._playing)
        while self._unanswered:
            _pass_over(self._pool, self._unanswered.popitem()[1])

    def _receive(self, pool: EnvPool, timeout: float) -> list[EnvStep | EnvRestart]:
        fresh: list[EnvStep | EnvRestart] = []
        for event in pool.receive(min(timeout, _LONGEST_WAIT)):
            is_stale = event.env_id in self._stale
            if isinstance(event, EnvRestart):
                self._playing.discard(event.env_id)
                self._stale.discard(event.env_id)
            elif is_stale:
                _pass_over(pool, event)
            else:
                self._playing.add(event.env_id)
                self._unanswered[event.env_id] = event
            if not is_stale:
                fresh.append(event)
        return fresh


def _pass_over(pool: EnvPool, message: EnvStep) -> None:
    asking = {key: step for key, step in message.steps.items() if step.decisions}
    pool.reply(message.env_id, {key: idle_actions(step) for key, step in asking.items()})


class _RemotePool:
    def __init__(self, pipe: Pipe, parameters: Mapping[str, ParameterValue]) -> None:
        self._pipe = pipe
        try:
            self._call("begin", parameters)
        except BaseException:
            pipe.close()
            raise

    def receive(self, timeout: float) -> list[EnvStep | EnvRestart]:
        return list(self._call("receive", timeout))

    def reply(self, env_id: int, actions: Mapping[BehaviorKey, Actions]) -> None:
        self._call("reply", env_id, actions)

    def set_parameters(self, parameters: Mapping[str, ParameterValue]) -> None:
        self._call("set_parameters", parameters)

    def reset(self) -> None:
        self._call("reset")

    def close(self) -> None:
        """The game waits for the next client."""
        self._pipe.close()

    def _call(self, *request: object) -> Any:
        self._pipe.send(request)
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer
