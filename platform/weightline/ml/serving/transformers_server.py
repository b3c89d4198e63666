"""The server of transformers, made to prompt and generate as an evaluation does."""

import asyncio
import contextlib
import copy
import json
import logging
import multiprocessing
import queue
import socket
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import torch
import uvicorn
from starlette.responses import JSONResponse, StreamingResponse
from transformers import AutoTokenizer
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelLoader, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from weightline.base.errors import InputError
from weightline.ml.data.chat.example import Example, Unusable
from weightline.ml.data.chat.messages import as_messages
from weightline.ml.data.chat.tools import as_tools
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate.generation import GREEDY
from weightline.ml.evaluate.prompts import Prompts
from weightline.ml.models.context_length import context_of
from weightline.ml.models.loading import load_model, quietly, stop_ids_of
from weightline.ml.serving.guard import Guard, Refusal
from weightline.ml.serving.reading import Asked, Reading, Said

# It takes these fields and ignores them, so any other value would give a wrong answer.
_ONLY: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "top_logprobs": [0],
    "presence_penalty": [0],
    "parallel_tool_calls": [True],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
}


class _Loaded(ModelLoader):
    """It has its one model, and loads nothing."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        # The handlers would parse replies in their own way, by these two.
        config = copy.copy(self.model.config)
        config.model_type, self.tokenizer.response_template = "", None
        return config, self.model.generation_config

    def load_processor(self, model_id: str) -> Any:
        return self.tokenizer


class _Inputs(dict):
    """A prompt's tokens, and for a conversation what is needed to read the answer."""

    def __init__(self, ids: list[int], asked: Asked | None = None) -> None:
        input_ids = torch.tensor([ids])
        super().__init__(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        self.ids, self.asked = ids, asked


class _Parser:
    """In the place of transformers' own, which knows the replies of only a few families."""

    initial_events = ()

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def feed(self, tokens: list[int]) -> list[dict[str, Any]]:
        return self._events(self._reading.add(tokens))

    def finalize(self) -> tuple[None, list[dict[str, Any]]]:
        return None, self._events(self._reading.add([], is_last=True))

    def _events(self, said: Said) -> list[dict[str, Any]]:
        texts = {"reasoning_content": said.reasoning, "content": said.content}
        calls = ({"field": "tool_calls", "value": {"function": each}} for each in said.calls)
        return [
            *({"type": "region_chunk", "field": f, "text": text} for f, text in texts.items()),
            *({"type": "region_close", **call} for call in calls),
        ]


class _Engine(EngineClient):
    """Generates in a thread of this process, and within the model's context."""

    def __init__(self, name: str, loader: _Loaded, prompts: Prompts) -> None:
        state, requests, results = GenerationState(), queue.Queue[Any](), queue.Queue[Any]()
        reader, writer = multiprocessing.Pipe(duplex=False)
        arguments = (state, requests, [results], writer, False, logging.ERROR)
        threading.Thread(
            target=self.run_engine,
            args=(lambda **_: (loader.model, loader.tokenizer), *arguments),
            daemon=True,
        ).start()
        if (fault := reader.recv()) is not None:
            raise fault
        super().__init__(name, loader, state, connection=(requests, results, 0))
        self.prompts = prompts
        self._ends = sorted({*prompts.stop_ids(), *stop_ids_of(loader.model)})

    async def generate_non_streaming(self, inputs: _Inputs, settings: dict) -> Any:
        """For a conversation, the text is the whole message as JSON, which `_Chats` unpacks."""
        reading = self._begin(inputs, settings)
        _, length, tokens = await super().generate_non_streaming(inputs, settings)
        said = reading.add(tokens, is_last=True)
        return json.dumps(said) if inputs.asked else said.content, length, tokens

    def generate_streaming(self, inputs: _Inputs, settings: dict, **_: Any) -> Any:
        parser = _Parser(self._begin(inputs, settings))
        return super().generate_streaming(inputs, settings, parser)

    def _begin(self, inputs: _Inputs, settings: dict) -> Reading:
        """It changes the `settings`, by which the handler tells `length` from `stop`."""
        if limit := context_of(self.model_config)["max_length"]:
            settings["max_new_tokens"] = min(settings["max_new_tokens"], limit - len(inputs.ids))
        settings["eos_token_id"] = self._ends
        stops = settings.get("stop_strings", [])
        return Reading(self.prompts.vocabulary, inputs.ids, inputs.asked, self._ends, stops)


class _OneModel(ModelManager):
    def __init__(self, engine: _Engine) -> None:
        super().__init__(engine.loader, engine.generation_state)
        self.engines[engine.model_id] = self.engine = engine

    def get_engine(self, model: str | None) -> _Engine:
        if model not in (None, name := self.engine.model_id):
            raise Refusal(404, f"The model {model} is not served here. Ask for {name}.")
        return self.engine

    def list_models(self, cache_dir: str | None = None) -> list[dict]:
        name = self.engine.model_id
        return [{"id": name, "object": "model", "created": 0, "owned_by": "weightline"}]


class _Chats(ChatCompletionHandler):
    def render_messages(self, engine: _Engine, messages: list[dict], body: dict) -> _Inputs:
        if not engine.prompts.is_conversation:
            raise Refusal(400, f"{engine.model_id} is no chat model. Use /v1/completions.")
        tools, variables = as_tools(body.get("tools")), body.get("chat_template_kwargs", {})
        example = Example(as_messages(messages), (), tools, template_kwargs=variables)
        text = engine.prompts.text(example)
        if tools and (omission := engine.prompts.omission(example)):
            raise Refusal(400, f"The model would not see the whole request: {omission}.")
        return _Inputs(engine.prompts.ids(text), Asked(text, tools))

    async def handle_request(self, body: dict, request_id: str) -> Any:
        response = await super().handle_request(_settled(body), request_id)
        if isinstance(response, StreamingResponse):
            return _with_end(response)
        answer = json.loads(response.body)
        choice = answer["choices"][0]
        said = Said(*json.loads((message := choice["message"])["content"]))
        message["content"] = said.content or (None if said.calls else "")
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.calls:
            choice["finish_reason"] = "tool_calls"
            message["tool_calls"] = [
                {"id": f"{request_id}_tool_call_{number}", "type": "function", "function": call}
                for number, call in enumerate(said.calls)
            ]
        return JSONResponse(answer)


class _Completions(CompletionHandler):
    encoder: Encoder

    async def run_in_thread(self, _: Any, prompt: str, **__: Any) -> _Inputs:
        """It is used only to tokenize. A chat model's prompt may spell its template's tokens."""
        prompts = self.model_manager.get_engine(None).prompts
        is_rendered = any(token in prompt for token in prompts.vocabulary.special)
        encode = prompts.ids if is_rendered else self.encoder.encode_prompt
        return _Inputs(await super().run_in_thread(encode, prompt))

    async def handle_request(self, body: dict, request_id: str) -> Any:
        response = await super().handle_request(_settled(body), request_id)
        return _with_end(response) if isinstance(response, StreamingResponse) else response


def _settled(body: dict[str, Any]) -> dict[str, Any]:
    """Left alone, generation_config.json would decide whether a temperature counts."""
    for field, allowed in _ONLY.items():
        if body.get(field, allowed[0]) not in allowed:
            values = " or ".join(map(json.dumps, allowed))
            raise Refusal(400, f"{field} can only be {values} on transformers' server.")
    if body.get("frequency_penalty", 0) <= -1:
        raise Refusal(400, "frequency_penalty must be above -1 on transformers' server.")
    dropped = {*_ONLY, *(["tools"] if body.get("tool_choice") == "none" else [])}
    settled = {field: value for field, value in body.items() if field not in dropped}
    settled = {field: value for field, value in settled.items() if value not in ([], {})}
    if isinstance(stop := settled.get("stop"), str):
        settled["stop"] = [stop]
    settings: dict[str, Any] = {"num_beams": 1}
    if "temperature" in body:
        settings |= {"do_sample": True} if body["temperature"] else GREEDY
    return settled | {"generation_config": json.dumps(settings)}


def _with_end(response: StreamingResponse) -> StreamingResponse:
    async def then_done(events: Any) -> AsyncIterator[str]:
        async with contextlib.aclosing(events):  # That ends the generation if the client has left.
            async for event in events:
                yield event
        yield "data: [DONE]\n\n"  # Some clients wait for it.

    response.body_iterator = then_done(response.body_iterator)
    return response


def _refusal(status: int) -> Callable[[Any, Exception], JSONResponse]:
    def answer(_: Any, error: Exception) -> JSONResponse:
        message = str(error).replace(" (`--max-model-len`)", "")  # No flag of ours.
        return (error if isinstance(error, Refusal) else Refusal(status, message)).response()

    return answer


class Server(uvicorn.Server):
    """It loads the model at once. `run` serves it until Ctrl-C."""

    def __init__(self, model: Any, folder: Path, name: str, trust_remote_code: bool) -> None:
        with quietly():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._engine = _Engine(name, _Loaded(model, tokenizer), Prompts.of_model(folder))
        manager, state = _OneModel(self._engine), self._engine.generation_state
        chats, completions = _Chats(manager, state), _Completions(manager, state)
        completions.encoder = Encoder(folder)
        app = build_server(manager, chats, completions, None, None, None)
        for fault in (Refusal, InputError, Unusable, ValueError):
            app.add_exception_handler(fault, _refusal(400))
        app.add_exception_handler(Exception, _refusal(500))
        config = uvicorn.Config(Guard(app), log_level="critical", timeout_graceful_shutdown=1)
        super().__init__(config)
        self.on_ready: Callable[[], None] = lambda: None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        # A thread that is still in torch aborts the process at its exit. Cancelled requests say so
        # within a few turns of the loop, and this one is answered after them.
        await asyncio.sleep(0.05)
        await self._engine.submit(lambda *_: None)


def serve(
    folder: Path,
    name: str,
    listener: socket.socket,
    on_ready: Callable[[], None],
    *,
    cpu_dtype: str,
    trust_remote_code: bool,
) -> None:
    has_gpu = torch.cuda.is_available()
    placement = {"dtype": "auto", "device_map": "auto"} if has_gpu else {"dtype": cpu_dtype}
    model = load_model(folder, trust_remote_code=trust_remote_code, **placement)
    server = Server(model, folder, name, trust_remote_code)
    server.on_ready = on_ready
    with quietly():
        server.run([listener])
