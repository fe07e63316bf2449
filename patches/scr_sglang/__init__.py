"""This is the SGLang plugin. docs/architecture.md follows a request through it."""
