"""What is swapped in which architecture."""
