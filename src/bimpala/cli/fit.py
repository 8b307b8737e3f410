"""The options of `fit` that say where a run goes. LightningCLI reads all the others."""

import bimpala
from bimpala.cli.allocator import lasting_imports
from bimpala.cli.arguments import Parser


def run_fit(argv: list[str]) -> None:
    parser = Parser(prog="bimpala fit", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--run_dir", "--trainer.default_root_dir")
    parser.add_argument("--resume", nargs="?", const="true", default="false")
    parser.add_argument("--ckpt_path")
    args, overrides = parser.parse_known_args(argv)
    folder = args.run_dir or (None if args.resume.lower() in ("true", "false") else args.resume)
    with lasting_imports():
        fit = bimpala.fit
    fit(args.config, overrides, run_dir=folder, resume=args.resume.lower() != "false", ckpt_path=args.ckpt_path)
