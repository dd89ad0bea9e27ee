"""Sets two groups of runs side by side: the same work in each, and how sure a difference is."""
