"""File-level operations behind the commands: read inputs, fit or apply a model, and write results."""
