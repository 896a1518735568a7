"""Follows KV-cache events, from the sockets to what each rank holds."""
