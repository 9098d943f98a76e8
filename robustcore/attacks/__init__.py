"""Adversarial attacks: norms, objectives, the gradient loop and AutoAttack."""
