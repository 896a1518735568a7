"""Reads the config file, flags and keyword arguments into settings."""
