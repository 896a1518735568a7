"""A History read from Prometheus, and the names that our series have there."""
