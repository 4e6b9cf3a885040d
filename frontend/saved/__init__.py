"""Programs in files: those that `aot_compile` makes, and those of `torch.export`. It imports `compiled.py`."""
