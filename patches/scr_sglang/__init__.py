"""Suffix Cache Reuse as an SGLang plugin. docs/architecture.md follows a request through it."""
