"""Starts a pfl worker, which meets the others through a file.

pfl joins its workers as it is imported, through torch's TCP store. That listens on every interface
and asks DNS for names. It serves only the first meeting, so the rounds do not change.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

import torch.distributed

_init_process_group = torch.distributed.init_process_group


def _meet_in_file(**arguments: Any) -> None:
    _init_process_group(**arguments | {"init_method": f"file://{Path(sys.argv[1]) / 'meeting'}"})


if __name__ == "__main__":
    torch.distributed.init_process_group = _meet_in_file
    runpy.run_module("harness.peer_pfl", run_name="__main__")
