"""`scr replay` counts what Suffix Cache Reuse would save on a log of chat requests."""
