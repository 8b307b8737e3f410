"""TEMPORARY."""

from bimpala.envs.level_files import MAX_LEVELS, as_ids, read_levels

__all__ = ["MAX_LEVELS", "as_ids", "read_levels"]
