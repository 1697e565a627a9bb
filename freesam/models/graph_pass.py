"""Programs for version 0.1.0 import this to register the `torch.compile` backend."""

import freesam.optimization.graph_pass  # noqa: F401
