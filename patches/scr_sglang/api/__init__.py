"""The HTTP process: sessions and options in, reports out."""
