"""Measurements that the docs quote. They are not part of the installed package."""
