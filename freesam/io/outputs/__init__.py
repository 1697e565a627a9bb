"""A job's results as files: one module for each format."""
