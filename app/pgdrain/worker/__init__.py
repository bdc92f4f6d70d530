"""Runs jobs: one loop that claims and settles, whether it was started or is draining."""
