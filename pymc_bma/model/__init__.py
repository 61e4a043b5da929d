"""What a PyMC or Bambi model says: its parameters, data and structure."""
