"""States: the values that a graph carries from one run to the next."""
