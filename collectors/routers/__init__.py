"""Reads the routers in front of the servers."""
