"""What every section of the configuration has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from queued.model.errors import suggest


class UnknownKey(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        self.key = key
        self.remedy = suggest(key.lower(), known) or f"; the keys are {', '.join(known)}"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise UnknownKey(key, known)
        return given
