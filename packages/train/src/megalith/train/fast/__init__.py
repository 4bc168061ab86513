"""Ways to run the same step faster. None of them changes its result."""
