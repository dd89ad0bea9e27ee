"""Plays a recording again under other settings, as a simulation of its trainer, workers and cores."""
