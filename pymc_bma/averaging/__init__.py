"""From weights and fits to one DataTree."""
