"""Ends a job early, for `--steps` and `--for`. experiments/stopping.py is the launcher's side."""
