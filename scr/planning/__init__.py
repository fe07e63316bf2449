"""Decide which of a record's entries a prompt reuses."""
