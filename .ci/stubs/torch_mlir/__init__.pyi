# The part of the MLIR bindings that Braze uses. Without these stubs, mypy sees only `Any` in them.
