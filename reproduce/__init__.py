"""The command line: tables and figures as data, the plan, the run store and rendering."""
