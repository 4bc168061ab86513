"""Starts ranks, or joins those of a launcher, and reports a rank that is missing or has failed."""
