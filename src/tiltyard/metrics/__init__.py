"""Statistics, timers, and the writers that show them."""
