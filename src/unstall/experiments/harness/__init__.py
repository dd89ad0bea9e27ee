"""Runs a task on the loader of a script or factory, against a simulated step."""
