"""Take a request from its arrival to its batch, on the scheduler's thread."""
