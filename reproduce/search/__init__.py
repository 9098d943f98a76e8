"""`compare --search`: random search over each row's ranges, and the choice among its candidates."""
