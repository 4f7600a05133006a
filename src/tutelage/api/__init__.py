"""Whole jobs, each behind one function."""
