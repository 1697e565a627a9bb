"""The decoders behind `read_image`. Their errors leave out the path, which `read_image` adds."""
