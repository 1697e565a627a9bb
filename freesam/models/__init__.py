"""The model families, the interface that they share, and the parts that they have in common."""
