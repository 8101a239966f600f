"""Gym if it is installed, since a script's other libraries then test for its classes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

gym: Any = import_module("gym" if find_spec("gym") else "gymnasium")
