"""The History interface, and its homes: memory, a recording, a snapshot and Prometheus."""
