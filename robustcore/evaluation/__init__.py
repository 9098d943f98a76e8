"""Clean and robust accuracy, confidence intervals and gradient masking checks."""
