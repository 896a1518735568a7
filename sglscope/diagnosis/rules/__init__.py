"""Each rule is one object in one file."""
