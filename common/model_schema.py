"""The keys of an experiment's [model]."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from umbel.common.errors import suggest
from umbel.common.sections import Section, key_error

MODELS = ("logistic", "mlp", "lenet5")


class Model(Section):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    initial_weights: str | None = None

    @property
    def is_own_code(self) -> bool:
        return ":" in self.name

    @property
    def arguments(self) -> dict[str, Any]:
        """What the model's builder is called with, besides the shape of the data."""
        return dict(self.model_extra or {})

    @classmethod
    def _takes_extra(cls, key: str, table: Mapping[str, Any]) -> bool:
        name = str(table.get("name", "mlp"))
        return name not in MODELS or (name == "mlp" and key == "hidden")

    @classmethod
    def _advice_on(cls, key: str) -> str:
        if key == "hidden":
            return 'it belongs to name = "mlp"'
        return suggest(key, [*cls.model_fields, "hidden"])

    @model_validator(mode="before")
    @classmethod
    def _fill_in_widths(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("name", "mlp") == "mlp":
            return {"hidden": [200, 200], **table}
        return table

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.name not in MODELS and not self.is_own_code:
            advice = suggest(self.name, [*MODELS, "my_module:build"])
            raise key_error("name", f"'{self.name}' is not known; {advice}")
        if self.name == "mlp":
            widths = self.arguments["hidden"]
            if not isinstance(widths, list) or any(type(n) is not int or n < 1 for n in widths):
                raise key_error("hidden", f"should list widths, like [200, 200], not {widths!r}")
        return self
