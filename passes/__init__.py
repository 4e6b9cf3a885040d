"""Passes over the IR, and the pipeline that orders them."""
