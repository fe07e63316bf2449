"""Serve requests on paper, for `scr replay` and for sessions in the shadow."""
