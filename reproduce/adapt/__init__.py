"""Read a user's images and models, adapt to them, and use the result. The entry point is `adaptation.py`."""
