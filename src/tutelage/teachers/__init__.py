"""Distributions to compare the student with."""
