"""Images and prompt files in; masks and embeddings out."""
