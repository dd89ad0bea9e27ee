"""What happened in a run: pure functions of its recording."""
