"""A data set's `type`: which columns Axolotl reads, and the text that it makes of them."""

from typing import Literal

from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.templates import ALPACA_REQUEST, ALPACA_TASK
from weightline.engine.importers.transforms import Tags, Wording, add_transform, cell, returning

Layout = Literal["plain", "turns", "chatml", "llama3"]
"""Rows are plain text, or turns in the config's template or in one that their type names."""
BRADLEY_TERRY = "bradley_terry.chat_template"

# For each style: the system prompt's frame, and the turn with and without an input.
_STYLES = {
    "instruct": (
        "{}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": (
        "SYSTEM: {}\n",
        "USER: {instruction}\n{input}\nASSISTANT:",
        "USER: {instruction}\nASSISTANT:",
    ),
    "chatml": (
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": (
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
_ALPACA_COLUMNS = {
    "alpaca": ("instruction", "input", "output"),
    "gpteacher": ("instruction", "input", "response"),
}
_OTHER_SPELLINGS = {"alpaca_chat": "alpaca:chat", "alpaca_instruct": "alpaca"}
_QUESTION_COLUMNS = {
    "argilla": "instruction", "icr": "input", "intel": "question", "prompt_pairs": "prompt",
    "ultra": "prompt",
}  # fmt: skip
_ANY_QUESTION = ("prompt", "input", "question", "instruction")
_USUAL_ROLES = {"human": "user", "gpt": "assistant"}
_OWN_CODE = "Give it a type such as chat_template or alpaca, then write a data.transform."


def import_rows(keys: Keys, choices: Choices, objective: str, target: str) -> Layout:
    if isinstance(keys.get("type"), dict):
        _user_defined(keys.section("type"), choices, objective, target)
        return "plain"
    kind = keys.text("type")
    layout = _layout(keys, choices, objective, target, _OTHER_SPELLINGS.get(kind, kind))
    keys.merge("type", target)
    return layout


def _layout(keys: Keys, choices: Choices, objective: str, target: str, kind: str) -> Layout:
    family, _, variant = kind.replace(":", ".").partition(".")
    if objective == "pretrain" or (objective, kind) == ("sft", "completion"):
        if objective == "sft":
            keys.decide("type", "Axolotl split a long text into several rows. Here it is one row.")
        keys.rename(field="text_column")
        keys.map("field", f"{target}.columns.text")
        keys.draft.default(f"{target}.columns.text", "text", "Axolotl's default.")
        return "plain"
    if objective == "sft":
        if kind == "chat_template":
            _conversations(keys, choices, target, ())
            return "turns"
        if family in _ALPACA_COLUMNS and (variant or "instruct") in _STYLES:
            lines = _alpaca(variant or "instruct").lines(*_ALPACA_COLUMNS[family])
            add_transform(keys.draft, choices, target, lines, "Alpaca's wording, as plain text.")
            return "plain"
        if kind == "sharegpt":
            raise keys.error("type", "is sharegpt, which Axolotl has dropped. Use chat_template.")
        if not kind:
            problem = "is missing, which means rows of tokens. weightline needs text, and its type."
            raise keys.error("type", problem)
    elif objective == "grpo":
        keys.decide("type", "Left out: it is your own code. Write it as a data.transform.")
        return "turns"
    elif kind == BRADLEY_TERRY:
        _one_question(keys, choices, objective, target, "icr")
        return "turns"
    elif objective == "dpo" and kind in ("chat_template", "chat_template.default"):
        _conversations(keys, choices, target, ("chosen", "rejected"))
        return "turns"
    elif objective == "dpo" and kind == "chat_template.argilla_chat":
        for side in ("chosen", "rejected"):
            keys.map(f"field_{side}", f"{target}.columns.{side}")
        return "turns"
    elif family in ("chatml", "llama3") and (
        variant in ("", "default", "argilla_chat", *_QUESTION_COLUMNS)
    ):
        _one_question(keys, choices, objective, target, variant or "default")
        return "chatml" if family == "chatml" else "llama3"
    elif kind in ("", "passthrough.default"):
        return "plain"
    raise keys.error("type", f"is {kind}, whose wording import does not know. {_OWN_CODE}")


def _one_question(keys: Keys, choices: Choices, objective: str, target: str, variant: str) -> None:
    """Left to itself, weightline would also read such columns as `input` and `history`."""
    sides = ("completion",) if objective == "kto" else ("chosen", "rejected")
    cells = {"system": cell("system")} | {side: cell(side) for side in sides}
    if variant == "argilla_chat" or (objective, variant) == ("dpo", "ultra"):
        cells |= {side: f"row[{side!r}][1]['content']" for side in sides}
    if variant == "argilla_chat":
        cells |= {"system": "None", "question": f"row[{sides[0]!r}][0]['content']"}
    elif variant == "default":
        cells["question"] = f"next((row[n] for n in {_ANY_QUESTION!r} if n in row), None)"
        cells |= {side: f"row.get({side!r}, {cell(f'{side}_response')})" for side in sides}
    else:
        cells["question"] = cell(_QUESTION_COLUMNS[variant])
    if objective == "kto":
        cells["label"] = cell("label")
    why = "Only the columns of this type are read."
    add_transform(keys.draft, choices, target, returning(cells), why)


def _alpaca(style: str) -> Wording:
    frame, with_input, without_input = _STYLES[style]
    context = ", paired with an input that provides further context"
    return Wording(
        frame.format(f"{ALPACA_TASK}{context}. {ALPACA_REQUEST}") + with_input,
        frame.format(f"{ALPACA_TASK}. {ALPACA_REQUEST}") + without_input,
    )


def _conversations(keys: Keys, choices: Choices, target: str, sides: tuple[str, ...]) -> None:
    tags = _tags(keys, target)
    columns = {name: keys.text(f"field_{name}", name) for name in ("messages", *sides)}
    columns |= {n: keys.text(f"field_{n}") for n in ("tools", "system") if f"field_{n}" in keys}
    keys.merge([f"field_{name}" for name in columns], target)
    drops_system = keys.flag("drop_system_message")
    keys.merge("drop_system_message", target)
    if tags.are_usual and not drops_system:
        keys.draft.put(f"{target}.columns", columns)
    else:
        lines, cells = tags.lines(columns["messages"]), {"messages": "messages"}
        if drops_system:
            lines += ["if messages and messages[0]['role'] == 'system':", "    del messages[0]"]
        else:
            cells["system"] = cell(columns.get("system", "system"))
        cells["tools"] = cell(columns.get("tools", "tools"))
        cells |= {side: f"message({cell(columns[side])} or {{}})" for side in sides}
        why = "It reads the messages as the config says."
        add_transform(keys.draft, choices, target, [*lines, *returning(cells)], why)

    trained = {tags.roles.get(str(each), str(each)) for each in keys.items("roles_to_train")}
    if trained == {"assistant"}:
        keys.drop("roles_to_train", "weightline does the same.")
    keys.decide("roles_to_train", "Left out: the assistant is trained. See assistant_only_loss.")
    for key in ("train_on_eos", "train_on_eot"):
        if keys.get(key) == "turn":
            keys.drop(key, "weightline does the same.")
        keys.decide(key, "Left out: the token that ends each trained turn is trained.")
    keys.drop(
        "template_thinking_key split_thinking",
        "Reasoning is given to the template in the form that it reads.",
    )


def _tags(keys: Keys, target: str) -> Tags:
    mappings, names = keys.section("message_property_mappings"), keys.section("roles")
    role = mappings.text("role", keys.text("message_field_role", "role"))
    content = mappings.text("content", keys.text("message_field_content", "content"))
    others = {name: name for name in ("tool_calls", "tool_call_id", "name", "reasoning_content")}
    others |= {n: mappings.text(n) for n in mappings.remaining() if n not in ("role", "content")}
    for key, ours in (("field_thinking", "reasoning_content"), ("message_field_training", "train")):
        if key in keys:
            others[ours] = keys.text(key)
    if others["reasoning_content"] == "thinking":  # It is read under that name too.
        others["thinking"] = others.pop("reasoning_content")
    roles = {str(each): name for name in names.remaining() for each in names.items(name)}
    mappings.merge(mappings.remaining(), target)
    names.merge(names.remaining(), target)
    keys.merge("message_field_role message_field_content", target)
    keys.merge("field_thinking message_field_training", target)
    return Tags(role, content, roles or _USUAL_ROLES, others)


def _user_defined(keys: Keys, choices: Choices, objective: str, target: str) -> None:
    def column(name: str) -> str:
        keys.merge([f"field_{name}"], f"{target}.transform")
        return keys.text(f"field_{name}", name)

    def wording(key: str, default: str, *names: str) -> str:
        text = keys.text(key) or default
        try:
            text.format(**dict.fromkeys(names, ""))
        except (LookupError, ValueError, AttributeError, TypeError):
            known = " and ".join(f"{{{name}}}" for name in names)
            raise keys.error(key, f"may only have {known}. Double any other braces.") from None
        keys.merge([key], f"{target}.transform")
        return text

    if objective == "sft":
        frame = wording("system_format", "{system}", "system")
        lines = [f"system = row.get({column('system')!r}, {keys.text('system_prompt')!r})"]
        keys.merge("system_prompt", f"{target}.transform")
        lines += Wording(
            wording("format", "{instruction} {input} ", "instruction", "input"),
            wording("no_input_format", "{instruction} ", "instruction"),
        ).lines(
            column("instruction"),
            column("input"),
            column("output"),
            f"({frame!r}.format(system=system) if system else '') + ",
        )
    else:
        prompt = wording("prompt_format", "{prompt}", "prompt", "system")
        filled = f"prompt=row[{column('prompt')!r}], system={cell(column('system'))} or ''"
        cells = {"prompt": f"{prompt!r}.format({filled})"}
        for name in ("completion",) if objective == "kto" else ("chosen", "rejected"):
            text = wording(f"{name}_format", f"{{{name}}}", name)
            cells[name] = f"{text!r}.format({name}=row[{column(name)!r}])"
        lines = returning(cells | ({"label": cell(column("label"))} if objective == "kto" else {}))
    add_transform(keys.draft, choices, target, lines, "The config's wording, as plain text.")
