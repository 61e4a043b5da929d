"""Changes of variables that make a posterior easier to sample and to approximate."""
