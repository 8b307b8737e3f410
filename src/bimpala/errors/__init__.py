"""The errors that users see, and the checks of arguments that raise them."""

from bimpala.errors.arguments import check_range, choice, imported, instance, integer
from bimpala.errors.kinds import InputError, RunError, first_line

__all__ = ["InputError", "RunError", "check_range", "choice", "first_line", "imported", "instance", "integer"]
