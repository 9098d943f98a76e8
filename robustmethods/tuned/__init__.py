"""The tuned recipe, which is ours and in neither paper: a standard teacher, adapted, then a robust student."""
