"""One file for each command, named as its function is. The docstring of that function is the command's help."""
