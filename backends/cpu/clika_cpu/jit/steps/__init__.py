"""One generator for each kind of step. Each reads like the loops that it emits."""
