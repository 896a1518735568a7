"""Programs that maintain the project. They are not installed."""
