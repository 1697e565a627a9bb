"""The names of Meta's `sam2` package, for images: `sam2.` becomes `freesam.sam2.`."""
