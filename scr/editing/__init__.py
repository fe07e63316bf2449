"""Edit a conversation on the server: clear old results and thinking, and drop old turns."""
