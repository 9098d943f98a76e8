"""Backbones, the classifier, pretrained weights, the model file and the frozen view."""
