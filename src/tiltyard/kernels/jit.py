"""How kernels are compiled.

Arrays are C-contiguous and writable: any other kind would be compiled anew. So would a kernel that
another gives a literal number, which is why some write 0 as `int(np.int64(0))`.
"""

# mypy: disable-error-code="import-untyped, untyped-decorator"
import hashlib
import inspect
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
from llvmlite.binding import add_symbol
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, overload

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
            if result := self._load_overload(sig, target_context):
                # Its callers must inherit these, as they would if it had just been compiled.
                result.library._reload_init.update(result.reload_init)
            return result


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


def large_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Other kernels call its machine code, where they would each compile a copy of a `kernel`."""
    compiled: Callable[..., R] = kernel(function)
    name = f"{function.__module__}:{function.__name__}"

    @intrinsic
    def call(typing: object, arguments: Any) -> object:
        kinds = tuple(map(types.unliteral, arguments))
        symbol, returned = _load_symbol(name, kinds)

        def emit(context: Any, builder: Any, _: object, given: Any) -> object:
            context.active_code_library._reload_init.add(partial(_load_symbol, name, kinds))
            convention, values = context.call_conv, cgutils.unpack_tuple(builder, given[0])
            kind = convention.get_function_type(returned, kinds)
            callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
            status, value = convention.call_function(builder, callee, returned, kinds, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        return returned(types.Tuple(kinds)), emit

    @wraps(function)
    def called(*arguments: Any) -> R:
        return compiled(*arguments)

    def from_kernel(*arguments: Any) -> Any:
        return call(arguments)

    from_kernel.__qualname__ = f"{name}.call"  # numba names machine code after it
    vars(called)["compiled"] = compiled
    overload(called, strict=False)(lambda *arguments: from_kernel)
    return cast(Callable[P, R], called)


def _load_symbol(name: str, kinds: tuple[Any, ...]) -> tuple[str, Any]:
    """Make a `large_kernel` known to the linker. Return its symbol, and the type of its result."""
    compiled, symbol = pkgutil.resolve_name(name).compiled, f"{name}{kinds}"
    compiled.compile(kinds)
    result = compiled.overloads[kinds]
    add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.llvm_func_name))
    return symbol, result.signature.return_type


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
