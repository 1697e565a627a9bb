"""SAM 2 and 2.1: our own definition of the model, on our layers."""
