"""Tells a vLLM that is writing from one that hangs. Neither answers until its batch is whole.

TRL's requests have no time-out, and a hung engine may still pass its health check. So only tokens
count as progress, and the supervisor finds their absence as it finds any stall.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from weightline.base.http_calls import get_directly
from weightline.base.secrets import basic_header
from weightline.job.build_context import BuildContext
from weightline.job.events import Reporter

_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_TO_ANSWER = 10.0
_TOKEN_COUNTS = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total\b.*", re.MULTILINE)


@contextlib.contextmanager
def awaiting_vllm(trainer: Any, work: BuildContext) -> Iterator[None]:
    """Around a generation by one of TRL's trainers that uses vLLM. Every rank enters it."""
    with contextlib.ExitStack() as stack:
        if (url := work.rank_info.server_url) is None:
            engine = trainer.vllm_generation.llm.llm_engine
            stack.enter_context(_counting_steps(engine, work.report))
        elif work.rank_info.rank == 0:
            stack.enter_context(_counting_tokens(url, work.report))
        work.report.awaited = "the vLLM server" if url else "the colocated vLLM"
        yield
        # Not after an error: stopping a hung server breaks the request, and it must still be named.
        work.report.awaited = None


@contextlib.contextmanager
def _counting_steps(engine: Any, report: Reporter) -> Iterator[None]:
    """`LLM.generate` calls `step` for each token of its batch."""
    step = engine.step

    @functools.wraps(step)
    def counted(*args: Any, **kwargs: Any) -> Any:
        report.advance()
        return step(*args, **kwargs)

    engine.step = counted
    try:
        yield
    finally:
        engine.step = step


@contextlib.contextmanager
def _counting_tokens(url: str, report: Reporter) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        before = None
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            if (counts := _token_counts(url)) and counts != before:
                report.advance()
                before = counts

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _token_counts(url: str) -> list[bytes]:
    """The lines of its Prometheus counters, or none if it does not answer."""
    login, _, address = urlsplit(url).netloc.rpartition("@")
    headers = {"Authorization": basic_header(login)}
    answer = get_directly(address, "/metrics", headers, _SECONDS_TO_ANSWER)
    return sorted(_TOKEN_COUNTS.findall(answer.body))
