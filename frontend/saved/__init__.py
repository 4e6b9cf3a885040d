"""Programs that `aot_compile` makes, and Braze's part of the file that holds one. It imports `compiled.py`."""
