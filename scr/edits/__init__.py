"""Name what a prompt changed, and decide which entries the change lets it reuse."""
