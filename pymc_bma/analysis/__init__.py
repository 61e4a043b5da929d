"""Functions of a result: Bayes factors, inclusion, quantities and sensitivity."""
