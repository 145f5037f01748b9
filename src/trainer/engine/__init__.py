"""The one training loop and its parts. It knows no pipeline."""
