"""Devices that run behind the host. The CPU needs none of this: its work is done when the host's call returns."""
