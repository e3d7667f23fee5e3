"""Made-up inputs for a model, for the checks that have to run it."""
