"""Run the forward pass of a batch with spans."""
