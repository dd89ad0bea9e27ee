"""Finds what decides whether a loader's settings can change, without running any of the job's code."""
