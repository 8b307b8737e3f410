"""The figures that only a study draws."""
