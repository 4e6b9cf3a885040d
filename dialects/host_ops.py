"""The host level."""
