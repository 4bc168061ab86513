"""The commands that look at a run: check, plan, doctor, report and sweeps."""
