"""The run folder: manifest, checkpoints, lock and logs. Imports no torch."""
