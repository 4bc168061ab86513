"""The one training loop, and what a rank does around it."""
