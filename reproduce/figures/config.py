"""Configs of the jobs that only figures need. Imports no torch."""

from robustcore.config import Attack, Config, Count


class ProjectionConfig(Config):
    images: Count  # Number of images from each domain.
    classes: tuple[int, ...]  # Class indices to include; all classes if empty.
    attack: Attack
