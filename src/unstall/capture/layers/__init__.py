"""Times each module of a model, on the steps that `--layers` profiles."""
