"""The job graph: planning, keys, the store, estimates and execution."""
