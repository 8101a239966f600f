"""Collectors and further learners spread over the user's Ray cluster."""

import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from torch.distributed import TCPStore

from tiltyard.errors import (
    LearnerLostError,
    NoPlayersLeft,
    SettingsError,
    TiltyardError,
    TrainingError,
)
from tiltyard.launch.collector_process import Failure
from tiltyard.launch.collectors import Death, Deliver, HostedCollectors, LocalHost
from tiltyard.launch.pools import PLAYERS_PER_COLLECTOR, PoolPlan
from tiltyard.launch.process_group import PATIENCE, ProcessGroup, await_arrivals, listen_at
from tiltyard.networks.devices import gpu_uuids, index_of_gpu
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.game import EnvSettings
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path
from tiltyard.unity.player import find_executable
from tiltyard.version import __version__

if TYPE_CHECKING:
    from tiltyard.runtime.coordinator import CollectorGroup
    from tiltyard.runtime.messages import CollectorCommand

_SECONDS_TO_ANSWER = 60
_CLOSING_SECONDS = 7.0
_SILENT_SECONDS = 30.0  # Ray itself may take over a minute to give up on a node


class RayLauncher:
    restarts_learners = True
    local_rank = 0

    def __init__(self, settings: RunSettings, address: str, is_restart: bool) -> None:
        env, computing = settings.env_settings, settings.torch_settings
        self._build = build_for_nodes(env)
        self._patience = env.timeout_wait
        connect(address)
        try:
            self.node, nodes = own_node(), checked_nodes(self._build, is_restart)
            learners = settings.distributed_settings.num_learners or (
                max(sum(node.gpus for node in nodes), 1) if computing.multi_gpu else 1
            )
            self.threads = computing.threads or (usable_cores() if learners == 1 else 1)
            self._learner: dict[str, float] = {"CPU": self.threads}
            if (computing.named_device or "").startswith("cuda"):
                self._learner["GPU"] = 1
            self._workers = learners - 1
            spare = sum(node.cpus for node in nodes) - self._workers * self.threads
            self.collectors = _collector_count(env, sum(node.cpus > 0 for node in nodes), spare)
            bundles = [*[self._learner] * self._workers, *[{"CPU": 1.0}] * self.collectors]
            purpose = f"{self.collectors} collectors and {self._workers} further learners"
            require_room(nodes, bundles, purpose)
            self._reserve()
        except BaseException:
            self.close()
            raise

    def start_collectors(
        self, plans: Sequence[PoolPlan], should_stop: Callable[[], bool]
    ) -> "CollectorGroup":
        if self._build:  # a node's working folder is not the user's
            plans = [replace(plan, env=plan.env.replace(env_path=self._build)) for plan in plans]
        places = [_in_bundle(self._collector_room, index) for index in range(len(plans))]
        return HostedCollectors(
            plans, lambda deliver: [RayHost(p, deliver) for p in places], should_stop
        )

    @contextmanager
    def start_learners(self, should_stop: Callable[[], bool]) -> Iterator[ProcessGroup | None]:
        if not self._workers:
            yield None
            return
        listener = listen_at(self.node)
        port, size = listener.getsockname()[1], self._workers + 1
        store = TCPStore(self.node, port, None, True, PATIENCE, master_listen_fd=listener.detach())
        tasks = [
            ray.remote(serve_driver)
            .options(max_retries=0, **_in_bundle(self._learner_room, rank))
            .remote(self.node, port, rank, size, self.threads)
            for rank in range(1, size)
        ]

        def look_around() -> None:
            if should_stop():
                raise KeyboardInterrupt
            if ray.wait(tasks, timeout=0)[0]:
                raise LearnerLostError("A learner ended while starting. See Ray's log of it.")

        try:
            await_arrivals(store, self._workers, look_around)
            group = ProcessGroup(store, "learners", 0, size, self.node)
            group.should_stop = should_stop
            yield group
        except LearnerLostError:
            _raise_own_failure(tasks)
            raise
        finally:
            for task in ray.wait(tasks, num_returns=len(tasks), timeout=1)[1]:
                ray.cancel(task, force=True)

    def close(self) -> None:
        ray.shutdown()  # which also gives back the placement groups

    def _reserve(self) -> None:
        # Two groups, so that the learners and the collectors each spread over all the nodes.
        if self._workers:
            gpu = {"GPU": 1.0} if "GPU" in self._learner else {}
            bundles = [{f"node:{self.node}": 0.001, **gpu}, *[self._learner] * self._workers]
            self._learner_room = reserve(bundles, "the learners", self._patience)
            if gpu:  # Ray does not tell a driver which GPU is its own
                asking = ray.remote(gpu_uuids).options(**_in_bundle(self._learner_room, 0))
                self.local_rank = index_of_gpu(ray.get(asking.remote())[0])
        self._collector_room = reserve(
            [{"CPU": 1.0}] * self.collectors, "the collectors", self._patience
        )


def build_for_nodes(env: EnvSettings) -> str | None:
    """The build's whole path, or None for a game that is not Unity's."""
    if env.env_path is None or env.attach:
        raise SettingsError(
            "Ray starts the players on its nodes, so it needs --env and takes no --attach. "
            "To train in the Editor, leave out --ray-address."
        )
    return str(local_path(env.env_path).expanduser().absolute()) if env.is_unity else None


def _raise_own_failure(tasks: list[Any]) -> None:
    """A learner that raised an exception would only raise it again after a restart."""
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=2)[0]:
        try:
            ray.get(task)
        except RayTaskError as error:
            raise TrainingError(f"A learner failed: {error.cause!r}") from error
        except RayError:
            continue  # it was killed, or lost with its node


def _collector_count(env: EnvSettings, nodes: int, spare_cpus: int) -> int:
    if env.num_collectors != "auto":
        return min(env.num_collectors, env.num_envs)
    wanted = max(nodes, env.num_envs // PLAYERS_PER_COLLECTOR) if env.is_unity else env.num_envs
    return max(min(wanted, env.num_envs, spare_cpus), 1)


def _in_bundle(group: PlacementGroup, index: int) -> dict[str, Any]:
    bundle = group.bundle_specs[index]
    return {
        "num_cpus": bundle.get("CPU", 0),
        "num_gpus": bundle.get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
    }


@dataclass(frozen=True)
class Node:
    node_id: str
    address: str
    cpus: int
    gpus: int


def connect(address: str) -> None:
    """Only ever to a cluster that runs already: one started here would call outward."""
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in host or not host or not port.isdigit()):
        raise SettingsError(
            f"--ray-address is {address!r}. Give the head's HOST:PORT, or auto, and type the "
            "command on one of the cluster's nodes."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise SettingsError(
            f"Cannot join a Ray cluster at {address}: {str(error).splitlines()[0].rstrip('.')}. "
            "Start one with `ray start`, and type the command on one of its nodes."
        ) from error


def _living_nodes() -> list[Node]:
    described: list[dict[str, Any]] = ray.nodes()
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("GPU", 0)),
        )
        for node in sorted(described, key=lambda node: node["NodeManagerAddress"])
        if node["Alive"]
    ]


def checked_nodes(build: str | None, some_may_be_lost: bool) -> list[Node]:
    """The nodes, once each is known to have tiltyard and the build.

    Ray takes some seconds to notice a lost node, and lists it as alive until then.
    """
    nodes = _living_nodes()
    check = ray.remote(num_cpus=0, max_retries=0)(node_problem)
    answers = {
        node: check.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.node_id, soft=False)
        ).remote(__version__, build)
        for node in nodes
        if node.cpus
    }
    problems = []
    for node, answer in answers.items():
        try:
            problem = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        except RayError as error:
            if some_may_be_lost:
                nodes.remove(node)
                continue
            problem = f"it cannot run tiltyard ({str(error).strip().splitlines()[-1]})"
        if problem:
            problems.append(f"{node.address}: {problem}")
    if problems:
        head = "Every node needs this tiltyard, and the build at the same path:"
        raise SettingsError("\n  ".join([head, *problems]))
    return nodes


def require_room(nodes: list[Node], bundles: list[dict[str, float]], purpose: str) -> None:
    cpus, gpus = (int(sum(bundle.get(kind, 0) for bundle in bundles)) for kind in ("CPU", "GPU"))
    if cpus > sum(node.cpus for node in nodes) or gpus > sum(node.gpus for node in nodes):
        raise _no_room(f"is too small: {purpose} need {cpus} CPUs and {gpus} GPUs", nodes)


def reserve(bundles: list[dict[str, float]], purpose: str, seconds: float) -> PlacementGroup:
    group = placement_group(bundles, strategy="SPREAD")
    if not group.wait(seconds):
        remove_placement_group(group)
        raise _no_room(f"had no room for {purpose} within {seconds:.0f} s", _living_nodes())
    return group


def _no_room(fault: str, nodes: list[Node]) -> SettingsError:
    lines = [f"{node.address}: {node.cpus} CPUs, {node.gpus} GPUs" for node in nodes]
    cure = "Add nodes, end other jobs, or lower --num-collectors, --num-learners or --threads."
    return SettingsError("\n  ".join([f"The Ray cluster {fault}. {cure} Its nodes:", *lines]))


def own_node() -> str:
    return str(ray.util.get_node_ip_address())


def node_problem(version: str, build: str | None) -> str | None:
    if version != __version__:
        return f"it has tiltyard {__version__}, and the driver has {version}"
    try:
        if build is not None:
            find_executable(build, sys.platform)
    except TiltyardError:
        return f"there is no build at {build}"
    return None


def serve_driver(driver: str, port: int, rank: int, size: int, threads: int) -> None:
    from torch.distributed import TCPStore

    from tiltyard.launch.process_group import PATIENCE, ProcessGroup, arrive, run_worker

    with suppress(LearnerLostError):  # the driver tells the user
        store = TCPStore(driver, port, timeout=PATIENCE)
        arrive(store)
        group = ProcessGroup(store, "learners", rank, size, own_node())
        run_worker(group, threads, 0, own_node(), lambda: False)  # Ray shows it only its GPU


class HostActor:
    """Messages cross as pickles, since Ray's own arrays would arrive read-only."""

    def __init__(self) -> None:
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        # It has reserved no GPU, so those of its node may be another job's.
        self._host = LocalHost(self._post, gpus=(), node=own_node(), has_run_folder=False)

    def start(self, index: int, plan: PoolPlan) -> None:
        try:
            self._host.start(index, plan)
        except OSError as error:  # nobody fetches this call's result
            self._post(index, Death(f"could not start ({error})"))

    def send(self, index: int, command: bytes) -> None:
        self._host.send(index, pickle.loads(command))

    def next_mail(self, seconds: float) -> bytes | None:
        """It answers even while the games are silent, which shows that its node is there."""
        try:
            return self._outbox.get(timeout=seconds)
        except Empty:
            return None

    def close(self) -> None:
        self._host.close()

    def _post(self, *mail: object) -> None:
        self._outbox.put(pickle.dumps(mail))


class RayHost:
    """One collector's bundle. When its node is lost, Ray moves the bundle to one with room."""

    def __init__(self, options: dict[str, Any], deliver: Deliver) -> None:
        self._options = options
        self._deliver = deliver
        self._actor: Any = None
        self._closing: Any = None
        self._reader: threading.Thread | None = None

    def start(self, index: int, plan: PoolPlan) -> None:
        if (actor := self._actor) is None:
            remote = ray.remote(HostActor).options(max_concurrency=2, **self._options)
            self._actor = actor = remote.remote()
            arguments = (index, actor, max(plan.env.timeout_wait, _SILENT_SECONDS))
            self._reader = threading.Thread(target=self._read, args=arguments, daemon=True)
            self._reader.start()
        actor.start.remote(index, plan)

    def send(self, index: int, command: "CollectorCommand") -> None:
        if actor := self._actor:
            actor.send.remote(index, pickle.dumps(command))

    def dismiss(self) -> None:
        if actor := self._actor:
            self._closing = (actor, actor.close.remote())

    def close(self) -> None:
        if self._closing and self._reader:
            actor, closed = self._closing
            ray.wait([closed], timeout=_CLOSING_SECONDS)
            ray.kill(actor)
            self._reader.join(2)

    def _read(self, index: int, actor: Any, seconds_to_start: float) -> None:
        ending: Death | Failure = Death("was lost with its Ray actor or node")
        has_answered = False
        try:
            while True:
                patience = _SILENT_SECONDS if has_answered else seconds_to_start
                if mail := ray.get(actor.next_mail.remote(1), timeout=patience):
                    self._deliver(*pickle.loads(mail))
                has_answered = True
        except GetTimeoutError:
            ray.kill(actor)
            if not has_answered:
                error = NoPlayersLeft(
                    f"Ray found no place for collector {index} within {seconds_to_start:.0f} s. "
                    "Add a node with a free CPU, or raise --timeout-wait."
                )
                ending = Failure(error, str(error), "")
        except RayError:
            pass
        self._actor = None
        self._deliver(index, ending)
