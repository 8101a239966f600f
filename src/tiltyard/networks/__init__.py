"""The PyTorch modules, with the layer shapes and formulas of ML-Agents."""
