"""The papers' tables: defined as data, filled from the run store, and rendered."""
