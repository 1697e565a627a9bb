"""A job on several GPUs or machines, through Ray."""
