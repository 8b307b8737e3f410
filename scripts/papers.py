"""Make every figure and table of both papers. Run it again to continue where it stopped.

    python scripts/papers.py                       # Figure 4 from the sweep `gates`: small agents, in mazes
    python scripts/papers.py --grid full           # Figure 4 from the sweep `figure4`, for a GPU
    python scripts/papers.py --runs logs/figure4   # Figure 4 from runs that you have
    python scripts/papers.py --only figure8 table1

index.md, in the folder given by --out, links each figure to its file and to the command that made it.
"""

import argparse
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

from drawings.diagrams import plot_architecture, plot_derivation

from bimpala import Agent, InputError, RunError, load, sweep
from bimpala.compare.runs import run_folders
from bimpala.errors import choice
from bimpala.storage.files import atomic, write_bytes
from bimpala.storage.tensors import fingerprint

#: Each figure's step, its file in that step's folder, and what it shows. Training the sweep is slowest, so it is last.
FIGURES = {
    "figure1": ("diagrams", "architecture.png", "The architecture"),
    "figure2": ("diagrams", "derivation.png", "From two kernels to a quadratic form"),
    "figure3": ("explain", "activations.png", "The top eigenfilters, with the cheese and without"),
    "figure5": ("explain", "singular_values.png", "The probe's singular values"),
    "figure6": ("explain", "spectra.png", "Spectra of singular channels and of single ones"),
    "figure7": ("decompose", "spectra.png", "An action's spectrum"),
    "figure8": ("ablate-actions", "ablation.png", "Play with the top eigenvectors of each action"),
    "figure9": ("ablate-last", "ablation.png", "Play with the top eigenfilters of the last convolution"),
    "figure10": ("ablate-all", "ablation.png", "Play with the top eigenfilters of all convolutions"),
    "table1": ("probe", "printed.txt", "F1 of the cheese probe at each site"),
    "dual": ("circles", "analyses/circles.png", "The dual form's Figures 1 to 5: data, boundary and attention"),
    "figure4": ("compare", "curves.png", "Bilinear against ReLU"),
}
ANALYSES = {
    "explain": "explain --concept cheese_at --cell 8 14 --site stage0.block1",
    "decompose": "decompose --site fc --action up",
    "ablate-actions": "ablate --basis actions",
    "ablate-last": "ablate --basis channels --sites last",
    "ablate-all": "ablate --basis channels --sites all",
    "probe": "probe --concept cheese_at --cell 8 14",
}
QUICK = {
    "explain": "--pairs 40 --levels 2 --max_steps 4",
    "decompose": "--levels 2",
    "ablate": "--levels 2 --max_steps 4 --keep 0 1",
    "probe": "--pairs 40 --sites stage2 fc",
    "fit": "--trainer.max_epochs 2",
    "compare": "--top 0",
    "sweep": "--total_steps 1024 --held_out.levels 2 --held_out.max_steps 4",
}
SWEEPS = {"small": "gates", "full": "figure4"}


def sized(args: argparse.Namespace, command: str) -> list[str]:
    return QUICK[command].split() if args.quick else []


def arguments(step: str, args: argparse.Namespace, agent: Agent) -> tuple[list[str], str]:
    """A step's arguments to `bimpala`, and the fingerprints of the weights that its result depends on."""
    folder = str(args.out / step)
    if step == "circles":
        return ["fit", "--config", "circles", "--run_dir", folder, "--resume", *sized(args, "fit")], ""
    if step == "compare":
        runs = run_folders(args.runs) if args.runs else train_sweep(args)
        weights = " ".join(fingerprint(load(run).state_dict()) for run in runs)
        return ["compare", *map(str, runs), "--out", folder, *sized(args, "compare")], weights
    command, *options = ANALYSES[step].split()
    return [command, args.agent, *options, "--out", folder, *sized(args, command)], fingerprint(agent.state_dict())


def train_sweep(args: argparse.Namespace) -> list[Path]:
    name = SWEEPS[args.grid]
    return [run.path for run in sweep(name, sized(args, "sweep"), out=args.out / name).runs]


def make(step: str, args: argparse.Namespace, agent: Agent) -> None:
    """Do a step, unless its printed.txt, which is written last, names the same command and weights."""
    folder = args.out / step
    if step == "diagrams":
        figures = {
            "architecture": plot_architecture(agent),
            "derivation": plot_derivation(agent, "stage0.block1.gate", 0),
        }
        for name, figure in figures.items():
            with atomic(folder / f"{name}.png") as scratch:
                figure.savefig(scratch, dpi=130)
        return
    words, weights = arguments(step, args, agent)
    printed, heading = (
        folder / "printed.txt",
        f"$ {shlex.join(['bimpala', *words])}\nWeights: {weights or 'its own'}\n\n",
    )
    files = [printed, *(folder / file for own, file, _ in FIGURES.values() if own == step)]
    if all(file.exists() for file in files) and printed.read_bytes().startswith(heading.encode()):
        print("  already done")
        return
    if printed.exists() and not printed.read_bytes().startswith(heading.encode()):  # no result replaces another
        names = (folder.with_name(f"{step}-earlier-{number}") for number in itertools.count(1))
        folder.rename(next(name for name in names if not name.exists()))
    result = subprocess.run([sys.executable, "-m", "bimpala", *words], stdout=subprocess.PIPE, check=True)
    write_bytes(printed, heading.encode() + result.stdout)


def write_index(out: Path, quick: bool) -> None:
    lines = ["# The papers' figures and tables", "", *["Made with --quick: the numbers mean nothing.", ""] * quick]
    lines += ["| Name | Shows | Command and output |", "| --- | --- | --- |"]
    for name, (step, file, words) in FIGURES.items():
        done = (out / step / file).exists() and (step == "diagrams" or (out / step / "printed.txt").exists())
        output = "" if step == "diagrams" else f"[{step}]({step}/printed.txt)"
        lines.append(
            f"| [{name}]({step}/{file}) | {words} | {output} |" if done else f"| {name} | {words} | not made yet |"
        )
    write_bytes(out / "index.md", "\n".join([*lines, ""]).encode())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="default: analyses/papers, or analyses/papers-quick")
    parser.add_argument("--agent", default="maze", help="the bilinear maze agent to analyse (default: the bundled one)")
    parser.add_argument("--only", nargs="+", default=list(FIGURES), metavar="NAME", help=", ".join(FIGURES))
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--grid", choices=SWEEPS, default="small", help="the runs to train for Figure 4")
    source.add_argument("--runs", type=Path, nargs="+", metavar="RUN", help="runs for Figure 4, instead of training")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that every step works")
    args = parser.parse_args(argv)
    args.out = args.out or Path("analyses", "papers-quick" if args.quick else "papers")
    try:
        chosen, agent = [choice("figure", name, FIGURES) for name in args.only], load(args.agent)
        if (agent.origin.game, agent.options["gate"]) != ("maze", "bilinear"):
            raise InputError(f"the paper analyses a bilinear maze agent, and {args.agent} is not one")
        for run in run_folders(args.runs or ()):
            load(run)
        steps = list(dict.fromkeys(step for name, (step, *_) in FIGURES.items() if name in chosen))
        for number, step in enumerate(steps, 1):
            print(f"Step {number} of {len(steps)}: {step}", flush=True)
            try:
                make(step, args, agent)
            finally:
                write_index(args.out, args.quick)
    except (InputError, RunError, OSError) as error:
        print(f"papers.py: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except subprocess.CalledProcessError as error:  # the command has said why
        return error.returncode
    print(f"See {args.out / 'index.md'}")
    return 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
