"""`unstall try`: measures changes on short real runs, and checks that the job trains on the same data."""
