"""Keeps one actor on each GPU, and turns what happens to them into events."""

import itertools
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from cudasan_batch import __version__
from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.schedule.demand import Demand
from cudasan_batch.orchestrator.schedule.orders import Order
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.installation import source_digest
from cudasan_batch.workers.node.shipping.model import ShippingError
from cudasan_batch.workers.node.worker import Setup, WorkerUpdate
from cudasan_batch.workers.suites.model import Source

from .executor import MAX_START_FAILURES, Joined, Left, Updated, WorkerEvent, worker_call
from .placement import Placement
from .ray_actor import actor_class
from .sending import SuiteSender

#: The cluster's GPUs are counted this often.
_COUNT_SECONDS = 1.0

#: Quick updates let a short sweep tune itself, but those of a large cluster would flood the driver.
_POLLS_PER_SECOND = 100
_SHORTEST_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 1.0


class _State(Enum):
    #: It is waiting for a GPU, or starting.
    REQUESTED = auto()
    #: It has its GPU, and the suites are being sent to its node.
    RECEIVING = auto()
    WORKING = auto()
    #: It keeps its GPU, so that Ray does not hand us that one again.
    RETIRED = auto()
    #: It gives its GPU back once it has ended its processes.
    LEAVING = auto()


#: An actor in one of these states has a GPU that is fit for use, and is polled.
_ACTIVE = (_State.RECEIVING, _State.WORKING)


@dataclass
class _Actor:
    id: int
    handle: Any
    state: _State = _State.REQUESTED
    name: str = "a GPU"
    #: When it last answered a poll.
    last_heard: float = 0
    has_worker: bool = False

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of its worker, and return Ray's reference to the answer."""
        return self.handle.call.remote(method, pickle.dumps(arguments))


class _PendingCall(NamedTuple):
    actor: _Actor
    method: str


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]


def _call_site(actor: _Actor, method: str, *arguments: object) -> Any:
    """Call a method of a worker's `Site`, and wait for the answer unless the actor leaves."""
    if actor.state is _State.RECEIVING:
        reference = actor.call("supply", method, *arguments)
        while actor.state is _State.RECEIVING:
            ready, _ = ray.wait([reference], timeout=0.2)
            if ready:
                answer = pickle.loads(ray.get(reference))
                if isinstance(answer, ShippingError):
                    raise answer
                return answer
    raise ShippingError("it has left")


class RayExecutor:
    def __init__(self, setup: Setup, placement: Placement, node_timeout: float) -> None:
        self._setup = setup
        self._placement = placement
        self._node_timeout = node_timeout
        self._actor_class = actor_class()
        self._actors: dict[int, _Actor] = {}
        self._ids = itertools.count(1)
        #: The calls that have not been answered, by Ray's reference to the answer.
        self._pending: dict[Any, _PendingCall] = {}
        self._last_listened = 0.0
        self._start_failures = 0
        self._demand = Demand()
        self._last_counted = 0.0
        self._gpus_by_node: dict[str, int] = {}
        self.largest_node = 0
        #: How many GPUs are ours or free.
        self._gpus_at_hand = len(placement.gpus)
        self._sending_threads: list[threading.Thread] = []
        self._sending_events: queue.SimpleQueue[Joined | Left | SendingFiles] = queue.SimpleQueue()

    def _actors_in(self, *states: _State) -> list[_Actor]:
        return [actor for actor in self._actors.values() if actor.state in states]

    def _count(self, *states: _State) -> int:
        return len(self._actors_in(*states))

    # What the loop calls.

    @property
    def expecting(self) -> bool:
        self._request_actors()
        gpus_held = self._count(*_ACTIVE, _State.RETIRED)
        has_other_gpus = gpus_held < max(1, sum(self._gpus_by_node.values()))
        return self.sending_suites or (has_other_gpus and self._count(_State.REQUESTED) > 0)

    @property
    def sending_suites(self) -> bool:
        return self._count(_State.RECEIVING) > 0

    @property
    def can_grow(self) -> bool:
        return bool(self._placement.address) and self._count(*_ACTIVE) != self._placement.limit

    def want(self, demand: Demand) -> float:
        if demand.usable > self._demand.usable:
            self._count_gpus_soon()
        self._demand = demand
        ceiling = demand.ceiling(self._placement.limit)
        for actor in reversed(self._actors_in(_State.REQUESTED, _State.RECEIVING)):
            if self._count(_State.REQUESTED, *_ACTIVE) > ceiling:
                self.give_back(actor.id)
        return ceiling

    def listen(self, timeout: float) -> list[WorkerEvent]:
        self._request_actors()
        seconds_away = time.monotonic() - self._last_listened
        events = self._receive_answers(timeout)
        for _ in range(self._sending_events.qsize()):
            if event := self._on_sending_event(self._sending_events.get()):
                events.append(event)
        self._last_listened = time.monotonic()
        # If it was the driver that stood still, no node is to blame for the silence.
        if seconds_away < self._node_timeout / 2:
            events += self._lose_silent_actors()
        return events

    def send(self, order: Order) -> None:
        self._call(order.worker, *worker_call(order))

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        self._call(id, "list_suites", sources)

    def retire(self, id: int) -> None:
        self._dismiss(id, _State.RETIRED)

    def give_back(self, id: int) -> None:
        self._dismiss(id, _State.LEAVING)

    def close(self) -> None:
        for actor in self._actors.values():
            actor.state = _State.LEAVING
        closing = [actor.call("close") for actor in self._actors.values() if actor.has_worker]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        # A thread that is still reading files need not be waited for. It will not call Ray again.
        for thread in self._sending_threads:
            thread.join(timeout=1)

    # Asking for actors.

    def _count_gpus(self) -> None:
        self._last_counted = time.monotonic()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        self._gpus_by_node = {
            node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]
        }
        self.largest_node = max([self.largest_node, *self._gpus_by_node.values()])
        if self._placement.address:
            free = int(ray.available_resources().get("GPU", 0))
            self._gpus_at_hand = self._count(*_ACTIVE) + free

    def _count_gpus_soon(self) -> None:
        self._last_counted = 0

    def _request_actors(self) -> None:
        if time.monotonic() - self._last_counted > _COUNT_SECONDS:
            self._count_gpus()
        if self._start_failures >= MAX_START_FAILURES:
            return
        unfit = self._count(_State.RETIRED)
        if self._placement.address:
            wanted = self._demand.to_ask_for(self._placement.limit, self._gpus_at_hand, unfit)
        else:
            wanted = self._gpus_at_hand - unfit
        for _ in range(wanted - self._count(_State.REQUESTED, *_ACTIVE)):
            actor = _Actor(next(self._ids), self._actor_class.remote())
            self._actors[actor.id] = actor
            setup = pickle.dumps(self._setup)
            reference = actor.handle.join.remote(__version__, source_digest(), setup)
            self._pending[reference] = _PendingCall(actor, "join")

    # Calls and their answers.

    def _call(self, id: int, method: str, *arguments: object) -> None:
        if actor := self._actors.get(id):
            self._pending[actor.call(method, *arguments)] = _PendingCall(actor, method)

    def _poll(self, actor: _Actor) -> None:
        actor.last_heard = time.monotonic()
        seconds = self._count(*_ACTIVE) / _POLLS_PER_SECOND
        seconds = min(max(seconds, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        self._call(actor.id, "poll", seconds)

    def _receive_answers(self, timeout: float) -> list[WorkerEvent]:
        references = list(self._pending)
        if not references:
            time.sleep(timeout)
            return []
        # Wait for one answer, and then take all that have come.
        ray.wait(references, timeout=timeout)
        answered, _ = ray.wait(references, num_returns=len(references), timeout=0)
        events = []
        for reference in answered:
            # An earlier answer may have got this call's actor killed.
            if reference in self._pending and (event := self._receive(reference)):
                events.append(event)
        return events

    def _receive(self, reference: Any) -> WorkerEvent | None:
        actor, method = self._pending.pop(reference)
        try:
            answer = pickle.loads(ray.get(reference, timeout=self._node_timeout))
        except RayError as error:
            return self._on_failed_call(actor, error)
        if method == "join":
            node, actor.name, info = answer
            return self._on_join(actor, node, info)
        if method == "poll" and actor.state in _ACTIVE:
            return self._on_update(actor, answer)
        if method == "close" and actor.state is _State.LEAVING:
            self._kill(actor)
        return None

    def _on_failed_call(self, actor: _Actor, error: RayError) -> Left | None:
        if actor.state is _State.RETIRED:
            return None
        if actor.state is _State.LEAVING:
            self._kill(actor)
            return None
        return self._lose(actor, _last_line(error))

    def _on_join(self, actor: _Actor, node: str, info: WorkerInfo | str) -> WorkerEvent | None:
        """`info` is a sentence if the actor could not start its worker."""
        if isinstance(info, str):
            return self._leave_out(actor, info)
        actor.state = _State.WORKING
        actor.has_worker = True
        self._start_failures = 0
        if node not in self._gpus_by_node:
            self._count_gpus()
        self._poll(actor)
        info = replace(info, gpus_on_host=self._gpus_by_node.get(node) or 1)
        joined = Joined(actor.id, actor.name, node, info)
        if self._placement.sender:
            self._start_sending(self._placement.sender, actor, joined)
            return None
        return joined

    def _on_update(self, actor: _Actor, update: WorkerUpdate) -> WorkerEvent | None:
        if update.unfit:
            return self._leave_out(actor, update.unfit)
        self._poll(actor)
        return Updated(actor.id, update) if actor.state is _State.WORKING else None

    # Sending the suites. The loop hears that a worker has joined only once the worker has them.

    def _start_sending(self, sender: SuiteSender, actor: _Actor, joined: Joined) -> None:
        actor.state = _State.RECEIVING
        arguments = (sender, actor, joined)
        thread = threading.Thread(target=self._send_suites, args=arguments, daemon=True)
        self._sending_threads.append(thread)
        thread.start()

    def _send_suites(self, sender: SuiteSender, actor: _Actor, joined: Joined) -> None:
        """Run in a thread. The actor's polls go on meanwhile, and tell if it dies or hangs."""
        announce = self._sending_events.put
        call = partial(_call_site, actor)
        try:
            failure = sender.send_to(joined.node, joined.worker.host, call, announce)
        except Exception as error:  # Otherwise the driver would wait for this thread for ever.
            failure = f"the suites cannot be sent to it: {_last_line(error)}"
            time.sleep(_LONGEST_POLL_SECONDS)  # If the actor has died, its poll must say so first.
        announce(Left(actor.id, actor.name, failure, died=False) if failure else joined)

    def _on_sending_event(self, event: Joined | Left | SendingFiles) -> WorkerEvent | None:
        if isinstance(event, SendingFiles):
            return event
        actor = self._actors.get(event.id)
        if not actor or actor.state is not _State.RECEIVING:
            return None
        if isinstance(event, Left):
            return self._leave_out(actor, event.cause)
        actor.state = _State.WORKING
        return event

    # Ending actors.

    def _dismiss(self, id: int, state: _State) -> None:
        actor = self._actors.get(id)
        if not actor:
            return
        actor.state = state
        self._count_gpus_soon()
        if actor.has_worker:
            self._call(id, "close")
        elif state is _State.LEAVING:
            self._kill(actor)

    def _kill(self, actor: _Actor) -> None:
        del self._actors[actor.id]
        actor.state = _State.LEAVING
        self._count_gpus_soon()
        self._pending = {
            reference: call for reference, call in self._pending.items() if call.actor is not actor
        }
        ray.kill(actor.handle)

    def _leave_out(self, actor: _Actor, cause: str) -> Left:
        """Retire an actor whose GPU or node is unfit."""
        self.retire(actor.id)
        return Left(actor.id, actor.name, cause, died=False)

    def _lose(self, actor: _Actor, cause: str) -> Left:
        """Give up an actor that has died or hangs. Another one is asked for in its place."""
        self._kill(actor)
        # Its GPU may be the cause, so its replacement runs the canaries again.
        self._setup = replace(self._setup, canaries_passed=frozenset())
        if not actor.has_worker:
            self._start_failures += 1
        return Left(actor.id, actor.name, cause, died=True)

    def _lose_silent_actors(self) -> list[Left]:
        """Ray itself takes a minute or more to give up on a frozen node."""
        now = time.monotonic()
        return [
            self._lose(actor, f"no answer for {self._node_timeout:g} s")
            for actor in self._actors_in(*_ACTIVE)
            if now - actor.last_heard > self._node_timeout
        ]
