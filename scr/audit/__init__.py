"""Choose served requests, and compare their replies with an exact prefill's."""
