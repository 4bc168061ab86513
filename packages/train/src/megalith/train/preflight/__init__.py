"""Settles and checks a run before any rank starts. `job.prepare_job` is the entry point."""
