"""Write one self-contained HTML page: an episode viewer, with the agent's curves, spectra and saved analyses."""

import argparse
from pathlib import Path

from bimpala.cli.arguments import add_agent, integer
from bimpala.cli.main import main
from bimpala.cli.output import Output
from bimpala.errors import RunError
from bimpala.nn.file import analyses_folder
from bimpala.report.contents import LEVELS, MAX_STEPS, open_agent
from bimpala.report.saved import missing, read_analyses
from bimpala.viz.report import check_out, write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser, device=None)
    parser.add_argument("--out", type=Path, default=Path("report.html"), help="the page (default: report.html)")
    parser.add_argument("--level", type=integer, nargs="+", default=LEVELS, help="default: 1000001 to 1000004")
    parser.add_argument("--max_steps", type=integer, default=MAX_STEPS, help=f"of a level (default: {MAX_STEPS})")
    parser.add_argument("--seed", type=integer, default=0, help="seed for sampling actions (default: 0)")
    parser.add_argument("--replay", action="store_true", help="find training frames by training again from the tape")
    saved = parser.add_mutually_exclusive_group()
    saved.add_argument("--analyses", type=Path, help="the folder of saved analyses (default: where commands save them)")
    saved.add_argument("--complete", action="store_true", help="first run the analyses that are missing")


def run(args: argparse.Namespace) -> Output:
    if args.complete:
        _complete(args)
    options = {name: getattr(args, name) for name in ("max_steps", "seed", "replay", "analyses", "device")}
    report = write_report(args.agent, args.out, levels=args.level, **options)
    size = report.path.stat().st_size
    parts = [f"Left out {name}: {reason}." for name, reason in report.skipped.items()]
    if report.missing:
        parts += ["Not in the page yet (--complete runs them all):", *(f"  {command}" for command in report.missing)]
    training = f", {report.training_frames:,} training frames" if report.training_frames else ""
    counts = f"{report.frames:,} steps of play{training}, saved analyses: {len(report.analyses)}"
    return Output(vars(report) | {"bytes": size}, [*parts, f"Wrote {report.path} ({size / 1e6:.1f} MB): {counts}."])


def _complete(args: argparse.Namespace) -> None:
    agent = open_agent(args.agent, args.level, args.max_steps, args.seed)
    check_out(args.out)
    for kind, (command, *options) in missing(agent, read_analyses(analyses_folder(args.agent), agent)[0]).items():
        print(f"Running {kind}")
        if (status := main([command, *options, f"--device={args.device or 'cpu'}", "--", args.agent])) == 130:
            raise KeyboardInterrupt
        if status:
            raise RunError(f"{kind} failed; without --complete, the page is written without it")
