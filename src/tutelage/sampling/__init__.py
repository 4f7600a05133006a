"""Drawing completions from the policy."""
