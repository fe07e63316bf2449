"""Suffix Cache Reuse: the decisions, as plain Python and NumPy. Nothing here imports SGLang."""
