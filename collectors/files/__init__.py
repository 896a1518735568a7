"""A History in files: recordings, and the data inside a snapshot."""
