"""The base class and the value types that all sections of the config share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Dtype = Literal["float32", "bfloat16", "float16", "float64"]
Count = Annotated[int, Field(ge=1, strict=True)]
CountOrZero = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# These are far above any real use. A slip of the finger past them would fill the memory before the job could say so.
Size = Annotated[Count, Field(le=2**20)]
Length = Annotated[Count, Field(le=2**24)]


class Section(BaseModel):
    """The base of every config section. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True, serialize_by_alias=True
    )
