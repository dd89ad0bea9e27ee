"""One package for each kind of input. Each gives a `Source` of timelines, and nothing else reads the input."""
