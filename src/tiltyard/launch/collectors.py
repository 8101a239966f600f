"""Collectors in other processes, near or far, replaced when they die."""

import logging
import multiprocessing
import pickle
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from tiltyard.errors import GameError, NoPlayersLeft, SettingsError
from tiltyard.launch.collector_process import Channel, Failure, run_collector
from tiltyard.launch.pools import PoolPlan
from tiltyard.runtime.machine import CpuMeter

if TYPE_CHECKING:
    from tiltyard.runtime.messages import CollectorCommand, CollectorReport

logger = logging.getLogger(__name__)

# Called from any thread with a collector's index and its Report, LogRecord, Failure or Death.
Deliver = Callable[[int, object], None]

_CLOSING_SECONDS = 5.0


@dataclass(frozen=True)
class Death:
    how: str


class Host(Protocol):
    """A machine that runs collectors. No method waits for them."""

    def start(self, index: int, plan: PoolPlan) -> None: ...

    def send(self, index: int, command: "CollectorCommand") -> None: ...

    def dismiss(self) -> None:
        """Ask them all to end."""

    def close(self) -> None:
        """Wait a few seconds for that, then insist."""


class LocalHost:
    def __init__(
        self, deliver: Deliver, gpus: Sequence[int], node: str = "", has_run_folder: bool = True
    ) -> None:
        """Collectors that act on CUDA take the `gpus` in turn, counted from the named device."""
        self._deliver = deliver
        self._gpus = gpus
        self._node = node
        self._cpu = CpuMeter()
        self._workers: dict[int, _Worker] = {}
        self._deadline: float | None = None
        self._logs = None
        if not has_run_folder:
            self._logs = tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True)

    def start(self, index: int, plan: PoolPlan) -> None:
        if self._logs:
            plan = replace(plan, log_dir=Path(self._logs.name))
        self._workers[index] = worker = _Worker(index, plan)
        worker.reader = threading.Thread(target=self._read, args=(index, worker), daemon=True)
        worker.reader.start()

    def send(self, index: int, command: "CollectorCommand") -> None:
        for name, assignment in command.assignments.items():
            device = collector_device(assignment.policy.device, self._gpus, index)
            policy = replace(assignment.policy, device=device)
            command.assignments[name] = replace(assignment, policy=policy)
        with suppress(OSError):  # its reader reports the death
            self._workers[index].channel.send(command)

    def dismiss(self) -> None:
        self._deadline = monotonic() + _CLOSING_SECONDS
        for worker in self._workers.values():
            with suppress(OSError):
                worker.channel.post(None)

    def close(self) -> None:
        if self._deadline is None:
            self.dismiss()
        for worker in self._workers.values():
            worker.reader.join(max((self._deadline or 0) - monotonic(), 0))
            if worker.reader.is_alive():
                worker.process.kill()
                worker.reader.join(1)
        if self._logs:
            self._logs.cleanup()

    def _read(self, index: int, worker: "_Worker") -> None:
        while True:
            try:
                message = worker.channel.receive()
            except (EOFError, OSError):
                break
            if not isinstance(message, logging.LogRecord | Failure):
                message.node, message.cpu = self._node, self._cpu.read()
            if self._deadline is None:
                self._deliver(index, message)
        worker.channel.close()
        worker.process.join(_CLOSING_SECONDS)
        worker.process.kill()
        worker.process.join()
        if self._deadline is None:
            self._deliver(index, Death(f"died with exit status {worker.process.exitcode}"))


def collector_device(named: str, gpus: Sequence[int], collector: int) -> str:
    kind, _, first = named.partition(":")
    if kind != "cuda":
        return named
    return f"cuda:{int(first or 0) + gpus[collector % len(gpus)]}" if gpus else "cpu"


class _Worker:
    reader: threading.Thread

    def __init__(self, index: int, plan: PoolPlan) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.channel = Channel(ours)
        self.process = context.Process(
            target=run_collector, args=(index, plan, theirs), name=f"collector-{index}"
        )
        self.process.start()
        theirs.close()


class CollectorError(RuntimeError):
    """An exception in a collector process. Its traceback there is attached as a note."""


class HostedCollectors:
    def __init__(
        self,
        plans: Sequence[PoolPlan],
        make_hosts: Callable[[Deliver], Sequence[Host]],
        should_stop: Callable[[], bool],
    ) -> None:
        """The hosts take the collectors in turn."""
        _require_picklable(plans[0].side_channels)
        self._plans = dict(enumerate(plans))  # of those that are not retired
        self._should_stop = should_stop
        self._deaths: Counter[int] = Counter()
        self._inbox: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._hosts = make_hosts(lambda index, message: self._inbox.put((index, message)))
        try:
            for index, plan in self._plans.items():
                self._host_of(index).start(index, plan)
        except BaseException:
            self.close()
            raise

    def receive(self, timeout: float) -> list["CollectorReport"]:
        try:
            mail = [self._inbox.get(timeout=timeout)]
        except Empty:
            return []
        while not self._inbox.empty():
            mail.append(self._inbox.get())
        reports: dict[int, CollectorReport] = {}
        for index, message in mail:
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, Failure):
                self._fail(index, message)
            elif isinstance(message, Death):
                reports.pop(index, None)  # its answer would reach the replacement
                self._replace(index, message)
            else:
                reports[index] = message
        return list(reports.values())

    def send(self, collector: int, command: "CollectorCommand") -> None:
        if collector not in self._plans:
            return
        if command.assignments:
            self._plans = {i: replace(plan, has_stepped=True) for i, plan in self._plans.items()}
        if command.parameters is not None:  # a replacement starts in the present lesson
            self._plans[collector] = replace(self._plans[collector], parameters=command.parameters)
        self._host_of(collector).send(collector, command)

    def close(self) -> None:
        hosts, self._hosts = self._hosts, []
        for host in hosts:
            host.dismiss()  # all at once, so that they close their games side by side
        for host in hosts:
            host.close()

    def _host_of(self, index: int) -> Host:
        return self._hosts[index % len(self._hosts)]

    def _replace(self, index: int, death: Death) -> None:
        if index not in self._plans or self._should_stop():  # a signal may reach every process
            return
        if not self._plans[index].has_stepped:  # another would most likely die in the same way
            cure = "Its own error, if it had one, is above. Otherwise check for memory to spare."
            self._retire(index, GameError(f"Collector {index} {death.how} while starting. {cure}"))
            return
        self._deaths[index] += 1
        limit = self._plans[index].env.max_lifetime_restarts
        if limit < 0 or self._deaths[index] <= limit:
            logger.warning(
                "Collector %d %s. Starting another, with new players.",
                index,
                death.how,
                extra={"restarted": "collectors"},
            )
            self._host_of(index).start(index, self._plans[index])
            return
        reason = GameError(
            f"Collector {index} {death.how}, and has had its {limit} restarts. Check that its "
            "machine has memory to spare, or raise --max-lifetime-restarts."
        )
        self._retire(index, reason)

    def _fail(self, index: int, failure: Failure) -> None:
        error = failure.error or CollectorError(failure.summary)
        error.add_note(f"In collector {index}:\n{failure.traceback}")
        if not isinstance(error, NoPlayersLeft):
            raise error
        self._retire(index, error)

    def _retire(self, index: int, reason: GameError) -> None:
        del self._plans[index]
        if not self._plans:
            raise reason
        logger.warning("%s The other collectors go on.", reason)


def _require_picklable(factory: object) -> None:
    try:
        pickle.dumps(factory)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingsError(
            f"side_channels must reach the collectors' processes, but cannot ({error}). Give a "
            "function at the top level of a module, or use one collector without `threaded`."
        ) from error
