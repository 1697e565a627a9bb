"""Vision transformers that the user built with segment-anything, timm or transformers."""
