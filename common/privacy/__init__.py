"""Differential privacy: accounting, ledgers, and DP-SGD."""
