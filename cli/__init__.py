"""The commands. Each imports what it needs only once it runs, so that `--help` is quick."""

import umbel.common  # noqa: F401  Turns telemetry off before Flower is imported.
