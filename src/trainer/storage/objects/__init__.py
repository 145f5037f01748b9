"""Object stores: talking to one, its lease, and local copies of what it holds."""
