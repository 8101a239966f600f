"""How kernels are compiled.

Arrays are C-contiguous and writable: any other kind would be compiled anew.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")

# Enough freedom to vectorise sums, without assuming that every number is finite.
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first use. The result releases the interpreter lock while it runs."""
    options = {
        "nogil": True,
        "fastmath": _FAST_MATH,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
    }
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        compiled = numba.njit(**options)(function)
    return cast(Callable[P, R], compiled)


@kernel
def start_numba() -> None:
    """The first kernel of a process takes 0.3 s to load, and the others a few milliseconds each."""
