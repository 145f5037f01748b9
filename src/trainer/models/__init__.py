"""Building, loading and running transformers models."""
