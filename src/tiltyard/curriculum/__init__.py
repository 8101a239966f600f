"""Lessons of environment parameters."""
