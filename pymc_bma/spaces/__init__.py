"""Sets of models too large to list by hand."""
