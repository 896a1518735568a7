"""Finds the servers to poll."""
