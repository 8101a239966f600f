"""The environment seam, and what fills it."""
