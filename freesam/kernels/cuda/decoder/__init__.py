"""The mask decoder in Triton, as accurate as fp32.

A prompt's results do not depend on the batch: no tile or order of accumulation changes with its size. The
width and the number of heads are powers of two, and so is T, from 8 to 64.
"""
