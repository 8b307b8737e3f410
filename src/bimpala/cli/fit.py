"""The options of `fit` that say where a run goes. LightningCLI reads all the others."""

import bimpala
from bimpala.cli.allocator import lasting_imports
from bimpala.cli.arguments import Parser
from bimpala.errors import InputError
from bimpala.storage.paths import as_path


def run_fit(argv: list[str]) -> None:
    parser = Parser(prog="bimpala fit", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--run_dir", "--trainer.default_root_dir")
    parser.add_argument("--resume", nargs="?", const="true", default="false")
    parser.add_argument("--ckpt_path")
    parser.add_argument("--from", dest="start_from")
    parser.add_argument("--allow_import", action="append", default=[])
    args, overrides = parser.parse_known_args(argv)
    resume = args.resume.lower() != "false"
    resumed = None if args.resume.lower() in ("true", "false") else args.resume
    if resumed and args.run_dir and as_path(resumed).resolve() != as_path(args.run_dir).resolve():
        raise InputError(
            f"--resume continues {resumed} in its own folder, so it does not go with --run_dir {args.run_dir}. "
            "To go on in a new folder, name the run's checkpoint with --ckpt_path, or the run with --from"
        )
    folder = args.run_dir or resumed
    with lasting_imports():
        fit = bimpala.fit
    fit(
        args.config,
        overrides,
        run_dir=folder,
        resume=resume,
        ckpt_path=args.ckpt_path,
        start_from=args.start_from,
        allow_import=args.allow_import,
    )
