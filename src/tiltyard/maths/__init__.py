"""Pure functions and running statistics."""
