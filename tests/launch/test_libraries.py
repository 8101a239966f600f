import subprocess
import sys

SCRIPT = """
import gc, weakref
from tiltyard.launch.libraries import loaded_libraries

class Cycle:
    def __init__(self):
        self.itself = self

def is_freed(reference):
    gc.collect()
    return reference() is None

older = Cycle()
with loaded_libraries():
    older = weakref.ref(older)
    assert gc.isenabled()
    assert not is_freed(older)
    assert is_freed(weakref.ref(Cycle()))
assert is_freed(older)

older = Cycle()
with loaded_libraries():
    older = weakref.ref(older)
    assert is_freed(older)
"""


def test_older_objects_are_spared_the_garbage_collector_only_during_the_first_run():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
