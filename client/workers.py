"""Which kind of worker does an experiment's jobs."""

from umbel.client.mistnet import MistWorker
from umbel.client.split import SplitWorker
from umbel.client.worker import Worker
from umbel.common.strategy_schema import MistNet, Split, Strategy


def worker_class(strategy: Strategy) -> type[Worker]:
    if isinstance(strategy, Split):
        return SplitWorker
    return MistWorker if isinstance(strategy, MistNet) else Worker
