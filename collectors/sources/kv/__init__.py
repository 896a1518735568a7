"""KV-cache events: from the sockets, through the sequence check, to what each rank holds."""
