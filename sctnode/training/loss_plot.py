"""A run's history as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from sctnode.training.checkpoint import History


def save_loss_plot(history: History, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    loss, body, bone = figure.subplots(1, 3)
    steps = [entry["step"] for entry in history]
    loss.plot(steps, [entry["loss"] for entry in history], ".-", color="black")
    loss.set(title="Training loss", xlabel="Step")
    for panel, region in (body, "body"), (bone, "bone"):
        for sequence in history[-1]["validation"]:
            errors = [entry["validation"][sequence][f"mae_{region}_hu"] for entry in history]
            panel.plot(steps, errors, ".-", label=sequence)
        panel.set(title=f"Validation: {region} MAE in HU", xlabel="Step")
        panel.legend()
    figure.savefig(path, dpi=110)
