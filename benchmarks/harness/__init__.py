"""The parts of speed.py. Modules named `peer_*` run in their own process, without Umbel."""
