"""A sweep's folder: a run for each arm and seed, and the names of the arms in their order."""

import json
from collections.abc import Sequence
from pathlib import Path

from bimpala.errors import InputError, first_line
from bimpala.run.folder import Run
from bimpala.storage.files import check_format, write_bytes
from bimpala.storage.paths import PathLike, as_path

FORMAT = 1


class SweepFolder:
    """
    Attributes:
        output: Holds what each run printed.
        analyses: Holds the comparisons.
        own_entries: All that it holds besides the runs.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.arms_file = self.path / "sweep.json"
        self.output = self.path / "output"
        self.analyses = self.path / "analyses"
        self.own_entries = (self.arms_file, self.output, self.analyses, Run(path, check=False).lock_file)

    def run(self, arm: str, seed: int) -> Run:
        return Run(self.path / f"{arm}-{seed}", check=False)

    def runs(self, arm: str) -> list[Run]:
        """Those of an arm that have begun, by rising seed."""
        places = map(arm_and_seed, self.path.glob("*"))
        seeds = sorted(place[1] for place in places if place and place[0] == arm)
        return [self.run(arm, seed) for seed in seeds if self.run(arm, seed).config_file.exists()]

    def arms(self) -> list[str]:
        """The control first. There are none if no sweep has used the folder."""
        if not self.arms_file.exists():
            return []
        try:
            stored = dict(json.loads(self.arms_file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.arms_file} is not a sweep's list of arms: {first_line(error)}") from error
        check_format(self.arms_file, "list of arms", stored.get("format"), FORMAT)
        return [str(name) for name in stored.get("arms", ())]

    def add_arms(self, names: Sequence[str]) -> None:
        """Put these first. Any that an earlier config had keep their names."""
        arms = list(dict.fromkeys([*names, *self.arms()]))
        if arms != self.arms():
            write_bytes(self.arms_file, json.dumps({"format": FORMAT, "arms": arms}).encode())


def arm_and_seed(run: Path) -> tuple[str, int] | None:
    """
    >>> arm_and_seed(Path("logs/rates/lr-3e-4-12")), arm_and_seed(Path("logs/rates/output"))
    (('lr-3e-4', 12), None)
    """
    arm, _, seed = run.name.rpartition("-")
    return (arm, int(seed)) if arm and seed.isdecimal() and seed == str(int(seed)) else None
