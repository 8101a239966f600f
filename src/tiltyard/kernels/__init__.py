"""Compiled arithmetic of the fused CPU back end."""
