"""Random programs, compared with eager and shrunk on failure."""
