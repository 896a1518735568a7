"""Input and output, one module per source."""
