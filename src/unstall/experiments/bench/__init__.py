"""Races pipeline strategies on the same data. `launch` runs in our process, and `race` in the target's."""
