"""The machine: its cores, its memory and its devices."""
