"""One HTML file that shows and compares runs. Nothing here needs torch."""

from umbel.analysis.report.writing import write_report

__all__ = ["write_report"]
