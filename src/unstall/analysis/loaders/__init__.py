"""What each loader did, and what the loop waited for in it."""
