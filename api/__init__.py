"""Braze, a torch.compile backend on MLIR and Triton."""
