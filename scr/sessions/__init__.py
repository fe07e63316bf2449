"""Keep sessions and their records, from a request's arrival to their eviction."""
