"""The interface of Unity's `mlagents_envs` package, over our own link to the game."""

__version__ = "1.1.0"  # of the interface, for scripts that test it
