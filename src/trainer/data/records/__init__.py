"""Chat and instruction records: from files to masked tokens."""
