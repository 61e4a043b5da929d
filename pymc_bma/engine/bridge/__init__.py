"""Bridge sampling between the posterior and a proposal that is fitted to it."""
