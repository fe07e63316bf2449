"""This package makes the decisions, in plain Python and NumPy. It never imports SGLang."""
