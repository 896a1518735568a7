"""Turns what servers and their logs say into typed records."""
