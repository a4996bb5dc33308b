"""The client: local training, its state, and its connection to the server."""

import umbel.common  # noqa: F401  Turns telemetry off before Flower is imported.
from umbel.client.connection import connect

__all__ = ["connect"]
