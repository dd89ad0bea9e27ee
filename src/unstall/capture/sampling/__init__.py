"""Looks at the job's threads from outside its calls: their stacks, what blocks them, and whether they hang."""
