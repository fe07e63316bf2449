"""Hold all that the plugin knows of one request in the scheduler."""
