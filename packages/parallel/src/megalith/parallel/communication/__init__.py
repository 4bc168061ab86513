"""The process groups of a job, and the collectives that run on them."""
