"""Reads server logs, after the fact or as they are written."""
