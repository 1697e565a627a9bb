"""nn.Modules on top of the kernels. They know nothing of calibration or of any one architecture."""
