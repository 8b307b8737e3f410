class HardMode(UserWarning):
    """Unused."""
