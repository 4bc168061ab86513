"""One HTML page that shows what some runs logged."""
