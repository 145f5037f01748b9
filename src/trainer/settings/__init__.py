"""Settings: their declarations, layers and errors. Imports no torch."""
