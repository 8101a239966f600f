"""Learners as ranks of torch.distributed: Gloo for messages, and NCCL for gradients on CUDA.

The process groups are objects of our own, never torch's global one, so a run can make them anew.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from tiltyard.errors import LearnerLostError
from tiltyard.specs import Array

# A killed rank is noticed at once, by its closed sockets. This is for a machine that vanishes.
PATIENCE = timedelta(minutes=10)


def arrive(store: dist.Store) -> None:
    store.add("arrived", 1)


def await_arrivals(store: dist.Store, followers: int, look_around: Callable[[], None]) -> None:
    """Making a group cannot be interrupted, so the first rank waits here. `look_around` raises."""
    while store.add("arrived", 0) < followers:
        look_around()
        time.sleep(0.02)


class Group:
    """Making it waits for all ranks. It implements `Peers`."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, address: str) -> None:
        """`address` is where the other ranks reach this one."""
        self.rank, self.size = rank, size
        self._store = dist.PrefixStore(name, store)
        self._failure: LearnerLostError | None = None
        self._nccl: Any = None
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = PATIENCE
        with self.watching():
            if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
                options._devices = [gloo.create_device(interface=interface.split(",")[0])]
            else:
                options._devices = [gloo.create_device(hostname=address)]
            self.gloo = gloo(self._store, rank, size, options)

    def total(self, numbers: Array) -> Array:
        summed = np.array(numbers)
        with self.watching():
            self.gloo.allreduce([torch.from_numpy(summed)]).wait()
        return summed

    def combine(self, gradient: Tensor, share: float) -> None:
        gradient.mul_(share)
        with self.watching():
            if gradient.is_cuda and dist.is_nccl_available():
                if self._nccl is None:
                    store = dist.PrefixStore("nccl", self._store)
                    self._nccl = dist.ProcessGroupNCCL(store, self.rank, self.size)  # type: ignore[call-arg]
                self._nccl.allreduce([gradient]).wait()
            else:
                summed = gradient.cpu()
                self.gloo.allreduce([summed]).wait()
                gradient.copy_(summed)  # nothing to do if it was on the CPU

    @contextmanager
    def watching(self, peer: int | None = None) -> Iterator[None]:
        """After one failure the ranks are out of step, so every later call fails too."""
        if self._failure:
            raise self._failure
        try:
            yield
        except RuntimeError as error:
            who = "another learner" if peer is None else f"learner {peer}"
            self._failure = LearnerLostError(
                f"Learner {self.rank} lost its connection to {who}, which probably crashed or was "
                "killed. The first learner saves if it can; continue with --resume."
            )
            if self._nccl is not None:
                self._nccl.abort()  # or the save would wait behind a stuck all-reduce
            raise self._failure from error


class GroupLink:
    """Messages to and from one rank. One thread may receive while others send."""

    def __init__(self, group: Group, peer: int, patience: timedelta = PATIENCE) -> None:
        self.patience = patience
        self._group, self._peer = group, peer
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        body = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with self._sending, self._group.watching(self._peer):
            for part in (torch.tensor([len(body)]), body):
                self._group.gloo.send([part], self._peer, 0).wait(self.patience)

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        with self._group.watching(self._peer):
            self._group.gloo.recv([size], self._peer, 0).wait(self.patience)
            body = torch.empty(int(size), dtype=torch.uint8)
            self._group.gloo.recv([body], self._peer, 0).wait(self.patience)
        return pickle.loads(body.numpy().data)
