"""`unstall bench`: measures pipeline strategies on the same data."""
