"""The live page, and the server that carries it."""
