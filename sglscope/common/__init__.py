"""Errors, limits, words, files and threads, which every other package may use."""
