"""The run folder and its format. Imports no torch."""
