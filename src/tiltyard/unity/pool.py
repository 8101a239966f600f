"""Unity games as a pool of environments.

The Editor, an attached player and a player that we launch differ in what happens when one is lost.
"""

import logging
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from tiltyard.errors import GameError, NoPlayersLeft
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue
from tiltyard.specs import Actions, BehaviorKey, EnvRestart, EnvStep
from tiltyard.unity import messages
from tiltyard.unity.codec import Codec
from tiltyard.unity.link import (
    Called,
    Connected,
    Connection,
    GameSettings,
    Handshake,
    Link,
    LinkEvent,
    TurnedAway,
)
from tiltyard.unity.messages import GameVersions
from tiltyard.unity.player import Build, Player, RestartBudget, VirtualDisplay, find_executable
from tiltyard.unity.server import LONGEST_POLL, Client, PortBusyError, Reactor
from tiltyard.unity.side_channels import (
    ChannelFactory,
    engine_frames,
    file_frames,
    parameter_frames,
)

logger = logging.getLogger(__name__)


Event = LinkEvent | Player  # a player stands for its exit

_ANY_PORT = (0,) * 20  # a port that is free for IPv4 may be taken for IPv6, so try a few
_SECONDS_TO_QUIT = 2.5
_SECONDS_TO_RECONNECT = 2.0
_AGENTS = (
    "The scene has an active Agent whose Behavior Type is Default, not Heuristic Only or "
    "Inference Only.",
    "That agent asks for decisions: it has a Decision Requester, or calls RequestDecision.",
)
_PROXY = "No http_proxy variable is set for the game, or no_proxy lists localhost."
_SLOW_START = "If the game only needs longer to start, raise --timeout-wait."


class GameTimeoutError(GameError):
    """The game has been silent for timeout_wait seconds."""


class GameStoppedError(GameError):
    """The game of a manual pool has quit, or its Editor has left Play mode."""


class UnityPool:
    """An `EnvPool` of the Editor, or of players. Making it starts them, and waits for none.

    A manual pool has one game, and leaves every decision to its caller. It sends no engine
    settings, tries no other port, starts the first episode only on `release`, and raises an error
    where another pool would wait or restart.
    """

    def __init__(
        self,
        env: EnvSettings,
        engine: EngineSettings,
        env_ids: Sequence[int],
        seed: int,
        log_dir: Path,
        parameters: Mapping[str, ParameterValue],
        has_stepped: bool = False,  # the game is known to work, so a failure is only a player's
        side_channels: ChannelFactory | None = None,
        is_manual: bool = False,
    ) -> None:
        self._state = PoolState(
            env, engine, seed, dict(parameters), side_channels, is_manual, has_stepped=has_stepped
        )
        self._envs: dict[int, UnityEnv] = {}
        self._display: VirtualDisplay | None = None
        self._answered: list[UnityEnv] = []  # since the last `receive`
        try:
            self._open(env_ids, log_dir)
        except BaseException:
            self.close()
            raise

    def await_connection(self) -> GameVersions:
        """Wait until the game of a manual pool has introduced itself."""
        (env,) = self._envs.values()
        while env.versions is None:
            self.receive(LONGEST_POLL)
        return env.versions

    def release(self) -> None:
        """Let the game of a manual pool start its first episode."""
        for env in self._envs.values():
            env.link.release()

    def receive(self, timeout: float) -> list[EnvStep | EnvRestart]:
        state, inbox = self._state, self._state.inbox
        while self._answered:
            self._answered.pop().catch_up()
        now = time.monotonic()
        deadline = now + timeout
        while True:
            wait = 0.0 if state.ready else max(min(deadline, state.next_check) - now, 0.0)
            with state.reactor.lock:  # or the other thread might take the call that we wait for
                state.reactor.poll(wait if inbox.empty() else 0)
            while not inbox.empty():
                env, event = inbox.get()
                env.handle(event)
            before, now = now, time.monotonic()
            # A wait that overran was spent suspended, and the players probably were too.
            state.waited += min(now - before, wait + 1.0)
            if now >= state.next_check:
                self._check(now)
            if state.ready or now >= deadline:
                ready, state.ready = state.ready, []
                return ready

    def reply(self, env_id: int, actions: Mapping[BehaviorKey, Actions]) -> None:
        env = self._envs[env_id]
        env.reply(actions)
        self._answered.append(env)

    def set_parameters(self, parameters: Mapping[str, ParameterValue]) -> None:
        self._state.parameters.update(parameters)
        for env in self._envs.values():
            env.update_parameters()

    def reset(self) -> None:
        for env in self._envs.values():
            env.reset()

    def close(self) -> None:
        envs, self._envs = list(self._envs.values()), {}
        display, self._display = self._display, None
        quitting = [env for env in envs if env.link.hang_up()]
        players = {env: env.player for env in envs if isinstance(env, LaunchedEnv) and env.player}
        deadline = time.monotonic() + _SECONDS_TO_QUIT
        try:
            while any(env.link.awaits_stop for env in quitting) and time.monotonic() < deadline:
                self._state.reactor.poll(deadline - time.monotonic())
            for env in quitting:
                if env in players:
                    players[env].wait(deadline - time.monotonic())
        finally:
            for player in players.values():
                player.kill()
            self._state.reactor.close()
            deadline = time.monotonic() + 1
            for player in players.values():
                player.wait(deadline - time.monotonic())
            if display is not None:
                display.close()

    def _open(self, env_ids: Sequence[int], log_dir: Path) -> None:
        state, settings = self._state, self._state.settings
        build = None
        if settings.env_path is not None and min(env_ids) < settings.num_envs:
            executable = find_executable(settings.env_path, sys.platform)
            if settings.xvfb:
                size = state.engine.width, state.engine.height
                self._display = VirtualDisplay(*size, settings.timeout_wait)
            display = self._display.name if self._display else None
            build = Build(executable, settings.env_args or (), state.engine, log_dir, display)
        try:
            for env_id in env_ids:
                if settings.uses_editor:
                    self._envs[env_id] = EditorEnv(state, env_id)
                elif build is not None and env_id < settings.num_envs:
                    self._envs[env_id] = env = LaunchedEnv(state, env_id, build)
                    env.launch()
                else:
                    self._envs[env_id] = AttachedEnv(state, env_id)
        except PortBusyError:
            if settings.uses_editor:
                raise
            raise PortBusyError(
                f"No port is free for player {env_id}. Choose a --base-port lower than "
                f"{settings.base_port}, or leave it out."
            ) from None

    def _check(self, now: float) -> None:
        state, envs = self._state, self._envs.values()
        state.next_check = min(env.check(now) for env in envs)
        if all(env.is_retired for env in envs):
            state.next_check = 0
            if not state.ready:  # the last EnvRestart is delivered first
                raise NoPlayersLeft(
                    "Every player has failed, and has used up its "
                    f"{state.settings.max_lifetime_restarts} restarts. The warnings above show "
                    "why. Mend the game, or raise --max-lifetime-restarts (-1 is no limit)."
                )


@dataclass
class PoolState:
    """What the environments of a pool share. Other threads touch only the inbox."""

    settings: EnvSettings
    engine: EngineSettings
    seed: int
    parameters: dict[str, ParameterValue]
    side_channels: ChannelFactory | None
    is_manual: bool
    reactor: Reactor = field(default_factory=Reactor)
    inbox: SimpleQueue[tuple["UnityEnv", Event]] = field(default_factory=SimpleQueue)
    ready: list[EnvStep | EnvRestart] = field(default_factory=list)
    waited: float = 0.0  # seconds spent in `receive`: the only clock by which a game is late
    next_check: float = 0.0  # by time.monotonic; 0 asks for a check at once
    has_stepped: bool = False  # so a failure is one player's, not the build's
    warnings: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            logger.warning("%s", message)


class UnityEnv(ABC):
    """A subclass says what it means for its kind of game to leave or fall silent."""

    is_retired = False

    def __init__(self, pool: PoolState, env_id: int, ports: Iterable[int]) -> None:
        self._pool, self.env_id = pool, env_id
        self._connection: Connection | None = None
        self._codec: Codec | None = None
        self._is_owed_a_reply = False
        self._held: list[Event] = []
        self._silent_since: float | None = pool.waited  # None while nothing is expected
        self.link = Link(
            pool.reactor,
            ports,
            pool.settings.listen,
            Handshake(
                (pool.seed + env_id) % 2**31,
                pool.settings.num_areas,
                b"" if pool.is_manual else engine_frames(pool.engine),
                lambda: pool.side_channels(env_id) if pool.side_channels else (),
                is_held=pool.is_manual,
            ),
            self._game_settings(resets=0),
            self._report,
        )

    @property
    def versions(self) -> GameVersions | None:
        return self._connection.versions if self._connection else None

    def handle(self, event: Event) -> None:
        if self._is_owed_a_reply:
            # That reply must not reach a later game, so news waits until it is given.
            self._held.append(event)
        elif isinstance(event, Called):
            if event.connection is self._connection and self._codec is not None:
                steps, statistics = self._codec.read(event.output)
                self._is_owed_a_reply = self._pool.has_stepped = True
                self._pool.ready.append(EnvStep(self.env_id, steps, statistics, event.seconds))
                event.connection.channels.deliver(event.output.records.side_channel)
        elif isinstance(event, Connected):
            self._on_connected(event.connection)
        elif isinstance(event, TurnedAway):
            if self._connection is None and not self._pool.has_stepped:
                raise event.reason  # it is the game that we are waiting for
            self._pool.warn_once(f"A game was turned away. {event.reason}")
        elif isinstance(event, Exception):
            raise event
        elif isinstance(event, Player):
            self._on_exit(event)
        elif event.connection is self._connection:
            if self._pool.is_manual:
                raise GameStoppedError("The game has quit, or the Editor has left Play mode.")
            self._on_left()

    def reply(self, actions: Mapping[BehaviorKey, Actions]) -> None:
        connection, codec = self._connection, self._codec
        assert self._is_owed_a_reply, f"environment {self.env_id} is not waiting for a reply"
        assert connection and connection.sent and codec  # noqa: PT018
        sent, settings = connection.sent, self.link.settings
        frames = connection.take_frames(settings)
        if settings.resets == sent.resets:
            connection.answer(codec.write(actions, frames))
        else:
            connection.answer(messages.reset(frames))
            self._pool.ready.append(EnvRestart(self.env_id))
        self._is_owed_a_reply = False
        self._silent_since = self._pool.waited

    def catch_up(self) -> None:
        """Handle the news that was held back for a reply."""
        if self._held and not self._is_owed_a_reply:
            held, self._held = self._held, []
            for event in held:
                self.handle(event)

    def update_parameters(self) -> None:
        self.link.settings = self._game_settings(self.link.settings.resets)

    def reset(self) -> None:
        self.link.settings = self.link.settings._replace(resets=self.link.settings.resets + 1)

    def check(self, now: float) -> float:
        """Deal with a silence that has lasted too long. Returns the time for the next check."""
        wait = self._pool.settings.timeout_wait
        if self._silent_since is None or self._is_owed_a_reply or self._held:
            return now + wait
        left = self._silent_since + wait - self._pool.waited
        if left > 0:
            return now + left
        self._silent_since = None
        self._on_silence()
        return now

    def _game_settings(self, resets: int) -> GameSettings:
        parameters = self._pool.parameters
        return GameSettings(
            parameter_frames(parameters, self.env_id), file_frames(parameters), resets
        )

    def _report(self, event: Event) -> None:
        self._pool.inbox.put((self, event))

    def _on_connected(self, connection: Connection) -> None:
        self._disconnect()
        versions = connection.versions
        self._connection = connection
        pool = self._pool
        self._codec = Codec(versions, pool.settings.image_order, pool.warn_once, pool.is_manual)
        self._silent_since = pool.waited
        logger.info(  # ML-Agents' words; launchers wait for them
            "Connected to Unity environment with package version %s and communication version %s",
            versions.package_text,
            ".".join(map(str, versions.communicator)),
        )
        if not (versions.loads_our_models or pool.is_manual):
            pool.warn_once(
                f"The game uses ML-Agents package {versions.package_text}. It can be trained, but "
                "it cannot load the exported model: update the package to 2.0 or later for that."
            )

    def _disconnect(self) -> None:
        self._silent_since = None
        if self._connection is not None:
            self.link.dismiss(self._connection)
            self._connection = self._codec = None
            stopped = self._pool.settings.uses_editor
            self._pool.ready.append(EnvRestart(self.env_id, editor_stopped=stopped))

    def _silence(self) -> str:
        what = "did not connect" if self._connection is None else "sent no step"
        return f"{what} within {self._pool.settings.timeout_wait} s"

    def _on_exit(self, player: Player) -> None:  # noqa: B027
        """Only a game that we started has an exit to report."""

    @abstractmethod
    def _on_left(self) -> None:
        """The game said that it is stopping."""

    @abstractmethod
    def _on_silence(self) -> None:
        """The game has not called for timeout_wait seconds."""


def _own_ports(pool: PoolState, env_id: int) -> range:
    """The stride keeps an environment off the ports of the run's others, in any process."""
    ports = range(pool.settings.base_port + env_id, 2**16, pool.settings.environments)
    return ports[:1] if pool.is_manual else ports


class EditorEnv(UnityEnv):
    """Once it has connected, the Editor may pause or stop for any time."""

    def __init__(self, pool: PoolState, env_id: int) -> None:
        port = pool.settings.editor_port
        try:
            super().__init__(pool, env_id, [port])
        except PortBusyError as error:
            cause = "is in use. End the other trainer, or choose"
            if isinstance(error.__cause__, PermissionError):
                cause = (
                    "is reserved. On Windows, Hyper-V, WSL and Docker reserve the ports that "
                    "`netsh interface ipv4 show excludedportrange protocol=tcp` lists. Choose"
                )
            raise PortBusyError(
                f"Port {port}, which the Editor calls, {cause} another port in both "
                "Project Settings > ML-Agents and --editor-port."
            ) from None
        self._lost: Client | None = None  # whose closing has been reported
        logger.info(  # ML-Agents' words; launchers wait for them
            "Listening on port %d. Start training by pressing the Play button in the Unity Editor.",
            port,
        )

    def check(self, now: float) -> float:
        """A crash sends no word, so its only sign is a closed connection that none follows."""
        client = self._connection.client if self._connection else None
        is_lost = client and client.closed_at and now - client.closed_at > _SECONDS_TO_RECONNECT
        if is_lost and client is not self._lost and not self._is_owed_a_reply:
            if self._pool.is_manual:
                raise GameStoppedError("The Editor is gone without a Stop. It may have crashed.")
            self._lost = client
            # It is not dismissed, since a paused game's client may close an idle connection.
            self._pool.ready.append(EnvRestart(self.env_id, editor_stopped=True))
            logger.warning(
                "The Editor is gone without a Stop, so it has probably crashed or been killed. "
                "Open it and press Play to continue this run, or press Ctrl-C to end it."
            )
        return min(super().check(now), now + _SECONDS_TO_RECONNECT / 2)

    def _on_connected(self, connection: Connection) -> None:
        if self._connection and self._connection.client is self._lost:
            self._connection = None  # its loss is not news again
        super()._on_connected(connection)

    def _on_left(self) -> None:
        self._disconnect()
        logger.info("The Editor stopped. Press Play to continue this run, or Ctrl-C to end it.")

    def _on_silence(self) -> None:
        pool = self._pool
        if pool.has_stepped and not pool.is_manual:
            return
        checklist = _editor_checklist(self.link.port)
        if self._connection is None or pool.is_manual:
            raise GameTimeoutError(f"The Unity Editor {self._silence()}. {checklist}")
        logger.warning("The Editor is connected, but no agent has stepped yet. %s", checklist)


class AttachedEnv(UnityEnv):
    """A player that the user starts. Its port stays open for a successor."""

    def __init__(self, pool: PoolState, env_id: int) -> None:
        super().__init__(pool, env_id, _own_ports(pool, env_id))
        logger.info(
            "Waiting for player %d: start it with --mlagents-port %d.",
            env_id,
            self.link.port,
        )

    def _on_left(self) -> None:
        self._wait_for_another("quit")

    def _on_silence(self) -> None:
        seconds = self._pool.settings.timeout_wait
        if not self._pool.has_stepped:
            raise GameError(
                f"Player {self.env_id} sent no step within {seconds} s. "
                + _attached_checklist(self.link.port)
            )
        self._wait_for_another(f"has sent nothing for {seconds} s")

    def _wait_for_another(self, what: str) -> None:
        self._disconnect()
        logger.warning(
            "Player %d %s. Start another with --mlagents-port %d, and it will join the run.",
            self.env_id,
            what,
            self.link.port,
        )


class LaunchedEnv(UnityEnv):
    """A player that we start, and start again when it fails."""

    def __init__(self, pool: PoolState, env_id: int, build: Build) -> None:
        settings = pool.settings
        super().__init__(
            pool, env_id, _own_ports(pool, env_id) if settings.fixed_ports else _ANY_PORT
        )
        self._build = build
        self._restarts = RestartBudget(settings)
        self._restart_time: float | None = None
        self.player: Player | None = None

    def launch(self) -> None:
        self.player = Player(self._build, self.env_id, self.link.port, self._report)
        self._silent_since = self._pool.waited

    def check(self, now: float) -> float:
        if self._restart_time is None:
            return super().check(now)
        if now < self._restart_time:
            return self._restart_time
        self._restart_time = None
        try:
            self.launch()
        except GameError as error:  # such as a build that is being replaced
            self._schedule_restart(f"Player {self.env_id} did not start.", str(error))
        return now

    def _on_left(self) -> None:
        self._disconnect()
        self._silent_since = self._pool.waited  # its exit follows, unless it hangs

    def _on_exit(self, player: Player) -> None:
        if player is self.player:
            self._fail(player, player.describe_exit())

    def _on_silence(self) -> None:
        if self.player is not None:
            self._fail(self.player, self._silence(), GameTimeoutError)

    def _fail(self, player: Player, what: str, error: type[GameError] = GameError) -> None:
        self._disconnect()
        self.player = None
        player.kill()
        player.wait(1)
        failure = f"Player {self.env_id} {what}."
        if not self._pool.has_stepped:
            raise error(
                f"The game could not start. {failure} {_build_checklist()}\n"
                + player.describe_logs()
            )
        if self._pool.is_manual:
            raise error(f"The player {what}.\n{player.describe_logs()}")
        self._schedule_restart(failure, player.describe_logs())
        self.check(time.monotonic())  # a restart that is due need not wait for the next receive

    def _schedule_restart(self, failure: str, details: str) -> None:
        now = time.monotonic()
        self._restart_time = self._restarts.book(now)
        self._pool.next_check = 0
        if self._restart_time is None:
            self.is_retired = True
            self.link.hang_up()
            plan = f"It is retired after {self._restarts.used} restarts (--max-lifetime-restarts)."
        elif self._restart_time > now:
            plan = f"Restarting it in {self._restart_time - now:.0f} s (--restarts-rate-limit-n)."
        else:
            plan = "Restarting it."
        extra = {} if self.is_retired else {"restarted": "players"}
        logger.warning("%s %s\n%s", failure, plan, details, extra=extra)


def _editor_checklist(port: int) -> str:
    return _checklist(
        "You pressed Play after starting tiltyard; the Editor calls only once. "
        "To train a build instead, name it with --env.",
        *_AGENTS,
        f"In Project Settings > ML-Agents, Connect to Trainer is on and the port is {port} "
        "(--editor-port changes ours).",
        "The Editor's Console shows no errors.",
        _PROXY,
        _SLOW_START,
    )


def _attached_checklist(port: int) -> str:
    return _checklist(
        f"The player was started after tiltyard, with --mlagents-port {port}.",
        "The player's localhost leads here. Unity dials nothing else, so a container needs the "
        "host's network or a forwarded port, and --listen must cover the address that it reaches.",
        *_AGENTS,
        _PROXY,
        _SLOW_START,
    )


def _build_checklist() -> str:
    return _checklist(
        "The build is complete, with its _Data folder, and is for this system.",
        "The training scene is the first in the build's scene list.",
        *_AGENTS,
        "On a machine without a display, you gave --no-graphics, or --xvfb for cameras.",
        _SLOW_START,
    )


def _checklist(*items: str) -> str:
    return "Check the following:\n" + "\n".join(f"  - {item}" for item in items)
