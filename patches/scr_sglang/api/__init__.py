"""The HTTP process reads sessions and options from requests, and adds reports to responses."""
