"""The two-way mask decoder on our kernels. It reads its weights from the model's own modules."""
