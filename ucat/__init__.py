"""UCAT (Zhang, Chao and Yan, IEEE TIP 2023) and its baselines. Start at `target.py`."""
