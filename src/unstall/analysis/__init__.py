"""What happened in a job: pure functions of its timelines."""
