"""Plays a recording again under other settings, as a simulation of its loop, workers and cores."""
