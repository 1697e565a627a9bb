"""The operations that layers are built from: reference, CUDA and CPU backends behind one dispatcher."""
