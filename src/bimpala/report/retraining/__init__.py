"""Runs that were trained otherwise than the report's agent: how they differ, how they play, and what follows."""
