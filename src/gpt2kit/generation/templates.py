"""The prompt format that an instruction model was trained on."""

import re
from collections.abc import Mapping


def apply_template(template: Mapping[str, str], instruction: str, input: str = "") -> str:
    """Only the two fields are filled, once, so braces in the template or the user's text stay as they are."""
    fields = {"instruction": instruction, "input": input}
    form = template["prompt_with_input" if input else "prompt"]
    return re.sub(r"\{(instruction|input)\}", lambda match: fields[match[1]], form)
