"""Images in; masks and pictures out."""
