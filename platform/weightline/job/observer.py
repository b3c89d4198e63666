"""Who is told how a task is going: a terminal, a Dagster run, or nobody."""

from weightline.job.events import Event
from weightline.job.task import Outcome, Task


class Observer:
    def tell(self, event: Event) -> None:
        if event.kind != "note":
            self.event(event)
        elif event.data["level"] == "warning":
            self.warn(event.data["text"])
        else:
            self.note(event.data["text"])

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def event(self, event: Event) -> None:
        pass

    def output(self, text: str) -> None:
        """Lines that the workers printed."""

    def attempt_failed(self, task: Task, outcome: Outcome) -> None:
        """An attempt that this process supervised ended without a result."""

    def interruption_cancels(self) -> bool:
        """Whether a person interrupted this run. If its machine did, the job should go on."""
        return True


class PassingOn(Observer):
    """Tells another observer everything. A subclass adds to that."""

    def __init__(self, inner: Observer) -> None:
        self._inner = inner

    def note(self, text: str) -> None:
        self._inner.note(text)

    def warn(self, text: str) -> None:
        self._inner.warn(text)

    def event(self, event: Event) -> None:
        self._inner.event(event)

    def output(self, text: str) -> None:
        self._inner.output(text)

    def attempt_failed(self, task: Task, outcome: Outcome) -> None:
        self._inner.attempt_failed(task, outcome)

    def interruption_cancels(self) -> bool:
        return self._inner.interruption_cancels()


class OfOtherWork(PassingOn):
    """For work within a stage that is not the stage's own, so that its warnings say whose it is."""

    def __init__(self, inner: Observer, work: str) -> None:
        super().__init__(inner)
        self._work = work

    def warn(self, text: str) -> None:
        super().warn(f"In {self._work}: {text}")
