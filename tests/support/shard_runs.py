"""Small runs on data sets that come as shards."""

from pathlib import Path

from flwr.app import ArrayRecord

from umbel.common.data.loading import load_data
from umbel.common.launch.experiment_file import load_experiment
from umbel.common.protocol.abilities import lacking
from umbel.common.protocol.jobs import Briefing
from umbel.common.training.problem import Problem


def each(column):
    return {"scheme": "column", "column": column, "clients": "each"}


def problem_of(source, partition=None, **keys):
    table = {"data": {"source": str(source), **keys}, "partition": partition or {"clients": 1}}
    experiment = load_experiment(table, {})
    return Problem.of(experiment, load_data(experiment.data, Path()), Path())


def labels_of(problem, examples):
    return [problem.data.encoding.target.classes[label] for label in examples.labels]


def shares(of):
    return [sorted(of[cid].tolist()) for cid in range(len(of.sizes))]


def lacked_by_the_first_release(problem):
    return lacking(
        Briefing.of(problem.experiment, problem.data.encoding, ArrayRecord()).text, set()
    )
