"""Judging what training made: acting from a saved model, measuring it, and drawing curves."""
