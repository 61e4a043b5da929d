"""A model at posterior draws and at new data."""
