"""Measures what users got from some servers in a range of time, and what limited those servers."""
