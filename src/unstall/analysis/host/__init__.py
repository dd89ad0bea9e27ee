"""What the machine offered, and who used it."""
