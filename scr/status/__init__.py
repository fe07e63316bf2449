"""`scr status` sums up a running server's metrics."""
