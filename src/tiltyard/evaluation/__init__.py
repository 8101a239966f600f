"""Acting from a saved model, and judging models and runs."""
