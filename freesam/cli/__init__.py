"""The command line, one file a command. Commands import torch late, so help and mistakes come at once."""
