"""On the scheduler's thread: a request's arrival, plan, admission and batch."""
