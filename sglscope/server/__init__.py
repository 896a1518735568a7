"""The HTTP routes that need no page, and who may use them."""
