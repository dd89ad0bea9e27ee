"""Starts a command, with the recorder and the sandbox if they are asked for, and ends it."""
