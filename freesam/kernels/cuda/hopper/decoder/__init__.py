"""Two of the mask decoder's large kernels, with the arithmetic of `cuda.decoder`.

A block keeps the small operand (a prompt's probes, or weights) in shared memory, and reads runs of 128 image
tokens straight into registers. Its two warp groups seldom wait for each other, so one loads while the other
multiplies.
"""
