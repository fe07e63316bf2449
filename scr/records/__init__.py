"""Describe what a session remembers, and compare a new prompt with it."""
