"""The CPU kernels in C++, behind a plain C interface. `library` says whether this machine has them."""
