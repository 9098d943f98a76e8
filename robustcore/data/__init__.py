"""Data sets: finding, preparing and batching them."""
