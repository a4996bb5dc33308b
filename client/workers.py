"""Which kind of worker does an experiment's jobs."""

from umbel.client.mistnet import MistWorker
from umbel.client.private import PrivateWorker
from umbel.client.split import SplitWorker
from umbel.client.worker import Worker
from umbel.common.schema import Experiment
from umbel.common.strategy_schema import MistNet, Split


def worker_class(experiment: Experiment) -> type[Worker]:
    strategy = experiment.strategy
    if experiment.privacy_of("example"):
        return PrivateWorker
    if isinstance(strategy, Split):
        return SplitWorker
    return MistWorker if isinstance(strategy, MistNet) else Worker
