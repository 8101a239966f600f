"""Kernels that several threads work through together, with no Python between their tasks.

The work is a run of phases, each of a few tasks. A phase begins when the one before is done. Any
thread may take any task, so threads can come and go, and the result does not depend on them.
"""

# mypy: disable-error-code="import-untyped, misc, untyped-decorator"
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tiltyard.kernels.jit import kernel
from tiltyard.kernels.threads import ThreadPool
from tiltyard.specs import Array

# A thread that has nothing to do looks this often, for about a tenth of a millisecond, then sleeps.
_LOOKS, _NAP = 4000, 0.0001


class Phases:
    def __init__(self, work: Callable[[Array, int, int], None], tasks: int, pool: ThreadPool):
        """`work(progress, end, thread)` is a kernel that does whatever `next_task` gives it."""
        self._work, self._tasks, self._pool = work, tasks, pool
        self._threads = min(tasks, pool.cores)
        # The tasks that are done, then for each task of a phase, how often it has been taken.
        self._progress = np.zeros(1 + tasks, np.int64)
        self._failure: BaseException | None = None

    def start(self, end: int, threads: int) -> None:
        """Have other threads work up to the phase `end`."""
        for thread in range(1, 1 + min(threads, self._threads)):
            self._pool.start(self._take_part, end, thread)

    def finish(self, end: int) -> None:
        """Work up to the phase `end` with every thread that can help."""
        if not self._has_reached(end):
            self.start(end, self._threads - 1)
            self._take_part(end, 0)
        if self._failure:
            raise self._failure

    def _has_reached(self, end: int) -> bool:
        return self._failure is not None or _done(self._progress) >= end * self._tasks

    def _take_part(self, end: int, thread: int) -> None:
        while not self._has_reached(end):
            try:
                self._work(self._progress, end, thread)
            except Exception as error:  # its task will never be done, so none may wait for it
                self._failure = error
            if not self._has_reached(end):
                time.sleep(_NAP)


@kernel
def next_task(progress: Array, end: int, thread: int) -> tuple[int, int]:
    """Take a task, and return its phase and its number there. The phase is -1 if there is none."""
    tasks = len(progress) - 1
    for _ in range(_LOOKS):
        phase = _load(progress, 0) // tasks
        if phase >= end:
            break
        for turn in range(tasks):  # its own first, whose memory is in its core's cache
            task = (thread + turn) % tasks
            if _load(progress, 1 + task) == phase and _raise_from(progress, 1 + task, phase):
                return phase, task
        _pause()
    return -1, -1


@kernel
def task_done(progress: Array) -> None:
    _increment(progress, 0)


@kernel
def _done(progress: Array) -> int:
    return int(_load(progress, 0))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _pause(typing: Any) -> Any:
    """Two threads of an x86 core share its units, which a thread that waits should leave free."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if binding.get_process_triple().startswith("x86_64"):
            kind, name = ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), emit


@intrinsic
def _load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.intp), emit


@intrinsic
def _increment(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        one = context.get_constant(types.int64, 1)
        builder.atomic_rmw("add", _address(context, builder, signature, arguments), one, "acq_rel")

    return types.void(array, types.intp), emit


@intrinsic
def _raise_from(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Add one if it has this value, and return whether it had."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, old = _address(context, builder, signature, arguments), arguments[2]
        swapped = builder.cmpxchg(address, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(swapped, 1)

    return types.boolean(array, types.intp, types.int64), emit
