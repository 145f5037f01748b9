"""A run folder in an object store: which objects it has, downloading them, and mirroring them."""
