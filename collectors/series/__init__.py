"""The metric catalog, the History interface and what implements it."""
