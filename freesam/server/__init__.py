"""The page of `freesam demo`. Its server needs the `demo` extra."""
