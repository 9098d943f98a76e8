"""The method registry, and the methods that belong to neither paper."""
