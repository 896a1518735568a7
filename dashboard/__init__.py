"""Charts, views, the live page and the snapshot."""
