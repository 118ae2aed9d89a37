"""Check a record against a model of its format."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lexp.interop.base import FormatError

Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, lt=1e30)]
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]


class Fields(BaseModel):
    """Other versions of a tool write other keys, so those are kept."""

    model_config = ConfigDict(extra="allow")


Checked = TypeVar("Checked", bound=Fields)


def checked(model: type[Checked], record: Any, where: str = "") -> Checked:
    try:
        return model.model_validate(record)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, error["loc"]))
        problem = "is missing" if error["type"] == "missing" else error["msg"].removeprefix("Input ")
        if error["type"] == "model_type":
            problem = "should be an object"
        raise FormatError(" ".join(filter(None, [where, key, problem]))) from None
