"""Keeping a PPO run's experience on a tape, and training on it again to reach any layer."""
