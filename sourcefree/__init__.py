"""Robust adaptation without source data (Agarwal et al., WACV 2022). Start at `adaptation.py`."""
