"""The job `track`, whose items are videos."""
