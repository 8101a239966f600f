"""Joining the user's Ray cluster, and checking that it can hold a run."""

import logging
import os
import socket
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiltyard.errors import SettingsError
from tiltyard.launch.sites.ray_roles import node_problem
from tiltyard.version import __version__

_SECONDS_TO_ANSWER = 60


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
