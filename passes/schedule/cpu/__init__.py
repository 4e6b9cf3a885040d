"""How a CPU's kernels are planned, and how their loops are written."""
