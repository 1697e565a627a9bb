"""On a CPU, Pillow's resize is a small part of the encoder's time."""

from freesam.kernels.reference.resize import encoder_input, resize

__all__ = ["encoder_input", "resize"]
