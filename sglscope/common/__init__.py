"""Holds the helpers for errors, limits, words, files and threads that every package may use."""
