"""Hooks that measure steps further: on the device, in memory, by layer and by operator."""
