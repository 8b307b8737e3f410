"""How the names in saved results are shown to people."""

SCORES = {"f1": "F1", "accuracy": "accuracy", "auroc": "AUROC", "r2": "R²"}
MEASURES = {"reading": "probe output", "arrows": "policy", "solved": "mazes solved", "reached": "goes to the cell"}
VERDICTS = {
    "carries the reading": "carries the probe output",
    "does not carry the reading": "does not carry the probe output",
}
