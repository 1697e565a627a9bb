"""The command line, one file per command. Commands import torch late, so help and usage errors are fast."""
