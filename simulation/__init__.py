"""Running a whole federation on one machine."""

import umbel.common  # noqa: F401  Turns telemetry off before Flower is imported.
from umbel.simulation.local_grid import LocalGrid
from umbel.simulation.simulator import SimulationResult, simulate

__all__ = ["LocalGrid", "SimulationResult", "simulate"]
