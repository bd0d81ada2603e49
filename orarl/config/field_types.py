"""The types of single settings, each with the words of its error."""

from typing import Annotated

from pydantic import Field

from orarl.config.validation import must

# The types are strict, so that neither `true` nor a text passes for a number.
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
NonNegative = Annotated[Finite, Field(ge=0), must("be a finite number of at least 0")]
Positive = Annotated[Finite, Field(gt=0), must("be a finite number above 0")]
Share = Annotated[Finite, Field(ge=0, le=1), must("be a finite number of at least 0 and at most 1")]
Count = Annotated[int, Field(strict=True, ge=0), must("be a whole number of at least 0")]
PositiveCount = Annotated[int, Field(strict=True, ge=1), must("be a whole number of at least 1")]
Switch = Annotated[bool, Field(strict=True), must("be true or false")]
Text = Annotated[str, Field(strict=True, min_length=1)]
OnePath = Annotated[Text, must("be one path")]
