"""Runs a wide matrix product or a search, and the work on its rows, a chunk of rows at a time."""
