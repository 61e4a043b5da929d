"""Sequential Monte Carlo from the prior to the posterior, and its Markov moves."""
