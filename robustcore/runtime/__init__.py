"""Devices, process groups, random streams, atomic file writes and progress output."""
