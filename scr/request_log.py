"""`scr agent` writes a request log, and `scr replay` reads it."""

LOG_VERSION = 1  # Each line that the agent writes has it as `scr_log`. Other lines have none.
