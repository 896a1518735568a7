"""Prometheus stores what sharded collectors export, and is read back as a History."""
