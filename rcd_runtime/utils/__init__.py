"""Errors, writing files, CSV, progress bars and threads."""
