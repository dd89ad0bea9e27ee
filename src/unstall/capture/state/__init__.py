"""What is known of this process as it runs: its session, and the activity and steps of each thread."""
