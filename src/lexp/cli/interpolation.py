"""Explain a `${...}` that OmegaConf cannot fill in, which is most often meant as plain text."""

import re

from omegaconf.errors import OmegaConfBaseException


def explain_interpolation(error: OmegaConfBaseException) -> str:
    problem, key = str(error).partition("\n")[0], error.full_key or "A value"
    if missing := re.search(r"Interpolation key '(.*)' not found", problem):
        name = missing[1]
        return (
            f"{key} holds ${{{name}}}, and there is no key '{name}' to fill it from. "
            f"To keep it as text, write \\${{{name}}}."
        )
    return f"{key} holds a ${{...}} that cannot be filled in ({problem}). To keep it as text, write \\${{ for ${{."
