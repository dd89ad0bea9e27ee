"""Ends a job early, for `--steps` and `--for`. experiments/launcher/limits.py is the launcher's side."""
