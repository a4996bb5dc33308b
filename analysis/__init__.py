"""Work on data files and run folders, outside any run."""

import umbel.common  # noqa: F401  Turns telemetry off before Flower is imported.
