"""Tells what SGLang has deprecated, and who still uses it."""
