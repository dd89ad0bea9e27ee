"""The ranks of a job, side by side."""
