"""Devices that a script imports for itself. The real ones are in `accelerators`."""
