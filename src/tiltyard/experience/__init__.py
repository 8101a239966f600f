"""Agents' steps on their way from the game to a gradient."""
