"""Turning a task's rows into scored rollouts."""
