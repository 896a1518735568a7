"""A simulated SGLang fleet."""
