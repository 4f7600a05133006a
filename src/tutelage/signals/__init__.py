"""The methods. Each annotates rollouts with terms of the loss."""
