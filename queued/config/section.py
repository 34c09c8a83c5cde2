"""What every section of the configuration has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class UnknownKey(ValueError):
    def __init__(self, key: str, value: object, known: list[str]) -> None:
        self.key = key
        self.value = value
        self.known = known


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = cls.key_names()
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise UnknownKey(key, given[key], known)
        return given
