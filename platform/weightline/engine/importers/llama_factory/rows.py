"""The columns and tags of one data set, and the text that LLaMA-Factory makes of them."""

from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.sources import LocalRows
from weightline.engine.importers.transforms import Tags, add_transform, cell, returning

_COLUMNS = "prompt query response history messages system tools chosen rejected kto_tag"
_USUAL_COLUMNS = {
    "prompt": "instruction", "query": "input", "response": "output", "messages": "conversations",
}  # fmt: skip
_USUAL_TAGS = {
    "role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt",
    "observation_tag": "observation", "function_tag": "function_call", "system_tag": "system",
}  # fmt: skip
_ROLES = {
    "user_tag": "user", "assistant_tag": "assistant", "observation_tag": "tool",
    "function_tag": "function_call", "system_tag": "system",
}  # fmt: skip
_MEDIA = {"images": "pictures", "videos": "videos", "audios": "audio"}
_OUR_NAMES = {"kto_tag": "label"}
_NEEDED = {"dpo": ("chosen", "rejected"), "reward": ("chosen", "rejected"), "kto": ("kto_tag",)}


def import_rows(
    keys: Keys, entry: Keys, choices: Choices, objective: str, target: str, rows: LocalRows
) -> bool:
    """Returns whether the rows have tools."""
    formatting = entry.text("formatting", "alpaca")
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise entry.error("formatting", "should be alpaca, sharegpt or openai.")
    columns = _columns(entry, target)
    asking = "prompt" if formatting == "alpaca" else "messages"
    answer = ["response"] if formatting == "alpaca" and objective in ("sft", "kto") else []
    if missing := [n for n in (asking, *answer, *_NEEDED.get(objective, ())) if n not in columns]:
        raise entry.error("columns", f"names no {missing[0]}, which {objective} needs. Add it.")
    entry.merge("formatting ranking", target)

    if objective == "pretrain":
        if formatting != "alpaca":
            raise entry.error("formatting", "is for conversations, but the stage is pt.")
        if not (rows.path and rows.path.suffix == ".txt"):
            entry.draft.put(f"{target}.columns.text", columns["prompt"])
        else:
            note = "The file is one document. In the original, each line was one and had an EOS."
            entry.draft.ask(f"{target}.files", note)
        return False

    only_last = objective == "sft" and keys.flag("mask_history")
    keys.merge("mask_history" if only_last else "", f"{target}.transform")
    beside = [name for name in ("system", "tools", *_NEEDED.get(objective, ())) if name in columns]
    if formatting == "alpaca":
        lines, why = _alpaca(columns, bool(answer)), "One line break joins instruction and input."
    else:
        tags = _tags(entry, target, formatting)
        named = {_OUR_NAMES.get(name, name): columns[name] for name in ("messages", *beside)}
        if tags.are_usual and not only_last and rows.columns() == set(named.values()):
            entry.draft.put(f"{target}.columns", named)
            return "tools" in columns
        lines, why = tags.lines(columns["messages"]), "Only the named columns and tags are read."

    cells = {"messages": "messages"}
    if only_last:
        cells = {"prompt": "messages[:-1]", "completion": "messages[-1:]"}
    for name in beside:
        is_message = name in ("chosen", "rejected") and formatting != "alpaca"
        code = f"message({cell(columns[name])} or {{}})" if is_message else cell(columns[name])
        cells[_OUR_NAMES.get(name, name)] = code
    add_transform(entry.draft, choices, target, [*lines, *returning(cells)], why)
    return "tools" in columns


def _columns(entry: Keys, target: str) -> dict[str, str]:
    """Once `columns` is there, a column that it does not name is not read, as with `tags`."""
    if "columns" not in entry:
        return _USUAL_COLUMNS
    given = entry.section("columns")
    for key, what in _MEDIA.items():
        if key in given:
            raise given.refusal(key, f"training on {what}", "It trains on text.")
    given.merge(_COLUMNS, target)
    return {name: given.text(name) for name in _COLUMNS.split() if name in given}


def _tags(entry: Keys, target: str, formatting: str) -> Tags:
    tags = _USUAL_TAGS
    if "tags" in entry:
        given = entry.section("tags")
        tags = {name: given.text(name) for name in _USUAL_TAGS if name in given}
        given.merge(list(_USUAL_TAGS), target)
        for name in ("role_tag", "content_tag"):
            if name not in tags:
                raise given.error(name, "is missing. Add it.")
    roles = {tags[name]: role for name, role in _ROLES.items() if name in tags}
    others = {"tool_calls": "tool_calls"} if formatting == "openai" else {}
    return Tags(tags["role_tag"], tags["content_tag"], roles, others)


def _alpaca(columns: dict[str, str], has_answer: bool) -> list[str]:
    parts = ", ".join(cell(columns[name]) for name in ("prompt", "query") if name in columns)
    lines = ["messages = []"]
    if "history" in columns:
        lines += [
            f"for question, answer in {cell(columns['history'])} or []:",
            "    messages.append({'role': 'user', 'content': question})",
            "    messages.append({'role': 'assistant', 'content': answer})",
        ]
    lines += [
        rf"question = '\n'.join(str(part) for part in [{parts}] if part)",
        "messages.append({'role': 'user', 'content': question})",
    ]
    if has_answer:
        lines.append(
            f"messages.append({{'role': 'assistant', 'content': {cell(columns['response'])}}})"
        )
    return lines
