"""Apply context edits in the HTTP process, before a prompt is rendered for the model."""
