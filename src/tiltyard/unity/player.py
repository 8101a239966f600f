"""A player's process and its logs."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tiltyard.errors import GameError
from tiltyard.settings.game import EngineSettings
from tiltyard.unity.tether import Tethered

_TAIL_LINES = 15
_TAIL_BYTES = 4000


@dataclass(frozen=True)
class Build:
    """How to start a pool's players."""

    executable: Path
    arguments: tuple[str, ...]  # the user's own
    engine: EngineSettings
    log_dir: Path
    display: str | None


class Player:
    """Calls `on_exit` from another thread when the process ends, for whatever reason."""

    def __init__(
        self, build: Build, env_id: int, port: int, on_exit: Callable[["Player"], None]
    ) -> None:
        command = [str(build.executable)]
        if build.engine.no_graphics or (build.engine.no_graphics_monitor and env_id != 0):
            command += ["-nographics", "-batchmode"]
        command += ["--mlagents-port", str(port)]
        log = _own_log(build.arguments)
        if log is None:
            log = build.log_dir.absolute() / f"Player-{env_id}.log"
            command += ["-logFile", str(log)]
            _set_aside(log)
        # A missing library is reported on the console, before Unity opens its log.
        console = build.log_dir / f"Player-{env_id}.out"
        _set_aside(console)
        self._logs = (log, console)

        try:
            build.log_dir.mkdir(parents=True, exist_ok=True)
            with console.open("wb") as output:
                self._tether = Tethered(
                    [*command, *build.arguments],
                    env=_variables(build.display),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
        except OSError as problem:
            raise GameError(
                f"Cannot start {build.executable}: {problem}. Check that it was built for this "
                "system and may be executed (chmod +x), and that the run's folder can be written."
            ) from None
        self._watcher = threading.Thread(target=self._watch, args=(on_exit,), daemon=True)
        self._watcher.start()

    def kill(self) -> None:
        self._tether.kill()

    def wait(self, timeout: float) -> None:
        self._watcher.join(max(timeout, 0))

    def describe_exit(self) -> str:
        status = self._tether.process.wait()
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        # Windows reports a crash as a large number, which is documented in hexadecimal.
        return f"exited with status {status if status < 2**16 else hex(status)}"

    def describe_logs(self) -> str:
        tails = [f"The end of {log}:\n{tail}" for log in self._logs if (tail := _tail(log))]
        return "\n".join(tails) or f"It wrote nothing to {self._logs[0]}."

    def _watch(self, on_exit: Callable[["Player"], None]) -> None:
        self._tether.process.wait()
        on_exit(self)


def _own_log(arguments: tuple[str, ...]) -> Path | None:
    for flag, value in zip(arguments, (*arguments[1:], "-"), strict=False):
        if flag.lower() == "-logfile":
            return Path(value)
    return None


def _set_aside(log: Path) -> None:
    """Keeps the log of the start before, and keeps its lines out of our messages."""
    with contextlib.suppress(OSError):
        log.replace(log.with_stem(f"{log.stem}-prev"))


def _variables(display: str | None) -> dict[str, str]:
    variables = dict(os.environ)
    # Unity's gRPC would send its calls to localhost through http_proxy.
    name = "NO_PROXY" if os.name == "nt" else "no_proxy"
    exempt = variables.get(name) or variables.get("NO_PROXY")
    variables[name] = f"{exempt},localhost" if exempt else "localhost"
    if display is not None:
        variables["DISPLAY"] = display
    return variables


def _tail(log: Path) -> str:
    if not log.is_file():  # the user's -logFile may name a device
        return ""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n".join(f"    {line}" for line in lines[-_TAIL_LINES:])
