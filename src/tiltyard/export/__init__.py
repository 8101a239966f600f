"""Models that Unity can load."""
