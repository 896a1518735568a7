"""Pure functions of a History that explain balance, the cache and trends."""
