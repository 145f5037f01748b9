"""Flags in, words out. Imports no torch until work starts."""
