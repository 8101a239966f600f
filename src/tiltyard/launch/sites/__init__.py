"""Where a run's processes go: this machine, the ranks of a launcher, or a Ray cluster."""
