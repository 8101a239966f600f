"""Searching for hyperparameters: `tiltyard tune`."""
