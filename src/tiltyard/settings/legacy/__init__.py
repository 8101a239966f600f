"""The files and flags of ML-Agents 0.17 and earlier, turned into today's settings."""
