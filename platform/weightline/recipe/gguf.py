"""The types of GGUF file that a recipe may ask for."""

from typing import Annotated, Any

from pydantic import BeforeValidator

FLOATS = ("f32", "bf16", "f16")
TYPES = (
    *FLOATS, "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
)  # fmt: skip
"""Those that `llama-quantize` makes well without an importance matrix, the finest first."""
_ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m", "fp16": "f16", "fp32": "f32"}


def _types(value: Any) -> list[str]:
    """In one order and spelling, so that no other way to write them makes the files again."""
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise ValueError("should list types, such as [q8_0, q4_k_m]")
    spelt = (name for word in words for name in word.lower().replace(",", " ").split())
    names = [_ALIASES.get(name, name) for name in spelt]
    if unknown := next((name for name in names if name not in TYPES), None):
        hint = ", ".join(TYPES)
        raise ValueError(f"{unknown} is no type that can be made. Choose from {hint}")
    return [name for name in TYPES if name in names]


GgufTypes = Annotated[list[str], BeforeValidator(_types, json_schema_input_type=str | list[str])]
