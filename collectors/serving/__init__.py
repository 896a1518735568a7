"""Routes that need no page."""
