"""The arithmetic of acting and learning, in PyTorch and fused, behind one seam."""
