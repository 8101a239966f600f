"""Loading a learner's libraries, without the garbage collector's searches through them."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MODULE = "tiltyard.runtime.coordinator"


@contextmanager
def loaded_libraries() -> Iterator[None]:
    """They make many objects and hardly any garbage. Searching them would cost half a second.

    The collector passes over all that exists by then, until the block ends.
    """
    # Only once, or each run of a script would keep the garbage of the run before.
    if _MODULE in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        importlib.import_module(_MODULE)
        gc.freeze()
    finally:
        gc.enable()
    try:
        yield
    finally:
        gc.unfreeze()
