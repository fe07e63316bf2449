"""Track who holds which slots, in the cache backend and a component for each pool."""
