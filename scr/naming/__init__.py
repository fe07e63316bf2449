"""Name each change in a prompt as one that makes room, or as a correction."""
