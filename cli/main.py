"""`umbel`."""

from umbel.cli import frame

app = frame.new_app(no_args_is_help=True)


@app.callback()
def umbel() -> None:
    """Federated learning on Flower and PyTorch."""


@app.command()
def simulate(
    file: frame.File = None,
    changes: frame.Changes = None,
    out: frame.Out = None,
    resume: frame.Resume = False,
    device: frame.Device = "auto",
) -> None:
    """Run an experiment, with all of its clients, on this machine."""
    with frame.command(frame.HOW_TO_RESUME):
        plan = frame.read_plan(file, changes, out, resume)

        from umbel.simulation.simulator import run_simulation

        run_simulation(plan, device, show=True)
