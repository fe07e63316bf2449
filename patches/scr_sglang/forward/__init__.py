"""The forward pass of a spliced batch."""
