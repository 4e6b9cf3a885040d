"""`braze opinfo`."""
