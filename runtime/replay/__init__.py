"""Replays a host program as a CUDA graph.

A graph reads the caller's inputs and writes into outputs that each call allocates afresh, so it holds their addresses.
`programs.py` splits the program in two around it, `policy.py` decides what to do when those addresses change,
`graph.py` records and patches it, `capturers.py` makes and launches it, and `lanes.py` owns the streams and the memory
that it runs on. `bursts.py` replays parts of a program that cannot be replayed whole. `captures.py` and `results.py`
have what the two ways share, and `segments.py` lays out a new pool.

It may import every other folder of the runtime.
"""
