"""The sections of a run's page, one a file. Each gives None where the run has no data for it."""
