"""The operations the layers are made of: plain torch, CUDA and CPU back ends behind one dispatcher."""
