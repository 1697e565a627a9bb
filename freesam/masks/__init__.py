"""The one mask type, and its run lengths, spans and polygons. Imports no torch."""
