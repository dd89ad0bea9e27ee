"""`unstall tune`: the replay shortlists settings, and the real loader decides."""
