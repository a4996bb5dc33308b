"""Flower's ClientApp. In a module of its own, Ray's actors import it once and keep its cache."""

from functools import cache
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from harness.task import Task, TrainingData

app = ClientApp()


@cache
def _resident(folder: str) -> tuple[Task, TrainingData, nn.Module]:
    task = Task(Path(folder))
    return task, TrainingData(task), task.model()


@app.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    task, data, model = _resident(config["folder"])
    inputs, labels = data.of_job(config["job"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train(model, inputs, labels)
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
