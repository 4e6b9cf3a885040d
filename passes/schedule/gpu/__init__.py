"""How a GPU's kernels are planned, and how their loops are written."""
