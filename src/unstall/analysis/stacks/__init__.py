"""From stack samples to the lines that hold lost time."""
