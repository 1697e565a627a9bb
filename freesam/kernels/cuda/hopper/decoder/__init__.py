"""The mask decoder's three large kernels, with the arithmetic of `cuda.decoder`.

A block keeps the small operand (a prompt's probes, or weights) in shared memory, and reads the image tokens
into registers, where it splits them.
"""
