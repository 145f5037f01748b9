"""From the files people have to batches of tokens."""
