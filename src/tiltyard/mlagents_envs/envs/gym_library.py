"""Gym if it is installed, since a script's other libraries then test for its classes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_spec = find_spec("gym")  # a mere folder of that name is found too, but has no origin
gym: Any = import_module("gym" if _spec and _spec.origin else "gymnasium")
