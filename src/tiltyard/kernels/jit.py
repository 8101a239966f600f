"""How kernels are compiled.

Arrays are C-contiguous and writable: any other kind would be compiled anew. So would a kernel that
another gives a literal number, which is why some write 0 as `int(np.int64(0))`.
"""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

P = ParamSpec("P")
R = TypeVar("R")

# Enough freedom to vectorise sums, without assuming that every number is finite.
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}
_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^(?:from|import) tiltyard\.(\S+)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, sig: object, target_context: object) -> object:
        """numba would first prepare its whole compiler, for 0.2 s. Loading needs the runtime."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first use. The result releases the interpreter lock while it runs."""
    compiled = numba.njit(
        function, nogil=True, fastmath=_FAST_MATH, error_model="numpy", no_cfunc_wrapper=True
    )
    with suppress(RuntimeError):  # neither the package nor the user's cache folder is writable
        compiled._cache = _Cache(function)
        # numba's own stamp covers one file, yet it compiles imported kernels and constants in.
        compiled._cache._cache_file._source_stamp = _stamp(Path(inspect.getfile(function)))
    return cast(Callable[P, R], compiled)


def part_of_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Written into the kernel that calls it, since each level of calls compiles all below anew."""
    return cast(Callable[P, R], numba.njit(function, inline="always"))


@cache
def _stamp(file: Path) -> bytes:
    """A hash of the module, and of those of ours that it imports, directly or not."""
    source = file.read_text("utf-8")
    digest = hashlib.sha256(source.encode())
    for module, names in _IMPORT.findall(source):
        place = _PACKAGE.joinpath(*module.split("."))
        stems = ["__init__", *re.findall(r"\w+", names)]
        for imported in [place / stem for stem in stems] if place.is_dir() else [place]:
            with suppress(FileNotFoundError):  # a name from a package need not be a module
                digest.update(_stamp(imported.with_suffix(".py")))
    return digest.digest()


@kernel
def start_numba() -> None:
    """The first kernel of a process takes 0.1 s to load, and the others a few milliseconds each."""
