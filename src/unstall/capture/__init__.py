"""Runs inside the user's processes. It uses the standard library and the torch that they loaded, nothing else."""
