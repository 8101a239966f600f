import shutil
import subprocess
import sys
from pathlib import Path

import tiltyard

MODULES = {
    "kernels/constant.py": "FACTOR = 2",
    "kernels/inner.py": """
from tiltyard.kernels.constant import (
    FACTOR,
)
from tiltyard.kernels.jit import kernel
@kernel
def inner(x): return FACTOR * x
""",
    "outer.py": """
from tiltyard.kernels import inner
from tiltyard.kernels.jit import kernel
@kernel
def outer(x): return inner.inner(x) + 1
print(outer(10), "loaded" if outer.stats.cache_hits else "compiled")
""",
}


def test_a_cached_kernel_follows_the_kernels_and_constants_that_it_imports(tmp_path):
    package = tmp_path / "tiltyard"
    (package / "kernels").mkdir(parents=True)
    for name in ("__init__.py", "version.py", "kernels/__init__.py", "kernels/jit.py"):
        shutil.copy(Path(tiltyard.__file__).parent / name, package / name)

    def run_with(modules):
        for name, source in modules.items():
            (package / name).write_text(source)
        command = [sys.executable, "-B", "-c", "import tiltyard.outer"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert run_with(MODULES) == "21 compiled"
    assert run_with({"kernels/unrelated.py": ""}) == "21 loaded"
    assert run_with({"kernels/constant.py": "FACTOR = 3"}) == "31 compiled"
    changed = MODULES["kernels/inner.py"].replace("*", "+")
    assert run_with({"kernels/inner.py": changed}) == "14 compiled"


ALLOCATING = """
import numpy as np
from tiltyard.kernels.jit import kernel
@kernel
def ones(count): return np.ones(count)
print(ones(2), "loaded" if ones.stats.cache_hits else "compiled")
"""


def test_a_cached_kernel_allocates_in_a_process_that_has_compiled_nothing(tmp_path):
    script = tmp_path / "allocating.py"
    script.write_text(ALLOCATING)

    outputs = [subprocess.check_output([sys.executable, script], text=True) for _ in range(2)]

    assert [output.strip() for output in outputs] == ["[1. 1.] compiled", "[1. 1.] loaded"]


LARGE = """
import numpy as np
from tiltyard.kernels.jit import kernel, large_kernel
@large_kernel
def ones(count): return np.ones(count)
@kernel
def middle(count): return ones(count).sum() + ones(3).sum()
@kernel
def outer(count): return middle(count) + 1
"""


def test_a_large_kernel_is_found_by_cached_callers_at_any_depth_and_its_errors_pass(tmp_path):
    (tmp_path / "large.py").write_text(LARGE)

    def run(code):
        command = [sys.executable, "-c", f"from large import *; print({code})"]
        return subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)

    assert run("ones(2), middle(2)").stdout == "[1. 1.] 5.0\n"
    assert run("outer(2), len(middle.stats.cache_hits)").stdout == "6.0 1\n"
    loaded = run("outer(2), len(outer.stats.cache_hits), flush=True); outer(-1")
    assert loaded.stdout == "6.0 1\n"
    assert "ValueError: negative dimensions" in loaded.stderr
