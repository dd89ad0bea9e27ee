"""The training loop: its bounds, its steps, and where the host's and the device's time went."""
