"""Many images: finding them, their prompts, running them through a model, and resuming."""
