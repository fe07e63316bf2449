"""Tell whose request it is, and which session it belongs to."""
