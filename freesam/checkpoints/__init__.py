"""Checkpoint files in, a stock float Sam out."""
