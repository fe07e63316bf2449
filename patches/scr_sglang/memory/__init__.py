"""Who holds which slots: the cache backend, and a component for each pool."""
