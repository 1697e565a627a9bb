"""Transformer blocks on our layers, for every family and for `optimize`."""
