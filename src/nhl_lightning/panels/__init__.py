"""Pictures and text, and writing them to loggers."""
