"""A snapshot's data is a range of a History, packed into one HTML file."""
