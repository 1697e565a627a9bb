"""Rewrites attention in a traced graph to the flash kernel.

`rewrite` (torch.export) and `backend` (torch.compile) are the two ways in, and both run `fuse`.
"""

from freesam.optimization.graph_pass.backend import register

register()
