"""Recording chosen layers during training, and scanning what was recorded."""
