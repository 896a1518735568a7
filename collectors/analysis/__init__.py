"""Pure functions of a History."""
