"""Finding and reading checkpoints, converted files and the cache."""
