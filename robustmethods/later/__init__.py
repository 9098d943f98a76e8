"""The methods that followed the two papers. docs/later-methods.md describes them."""
