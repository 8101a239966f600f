"""Sending a run to Weights & Biases or MLflow."""
