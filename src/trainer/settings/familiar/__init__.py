"""The names of other trainers' settings, and what each means here."""
