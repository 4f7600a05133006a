"""The user's task: rows of data and the rewards that score answers. Imports no torch."""
