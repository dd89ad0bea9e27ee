"""Starts jobs and measurements, and reads their results."""
