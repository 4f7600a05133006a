"""Rewards: the built-in ones, and how any reward is bound to columns and called under a time limit."""
