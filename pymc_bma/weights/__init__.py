"""From numbers to model weights."""
