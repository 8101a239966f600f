"""Typed, frozen settings, and how they are read from YAML and flags."""
