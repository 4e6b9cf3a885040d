"""The IR: ops, types, verifiers and the index algebra."""
