"""Runs that unstall recorded."""
