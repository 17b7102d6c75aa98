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
from typing import Any

import ray
from ray.exceptions import RayError

from cudasan_batch import __version__
from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.schedule.demand import Demand
from cudasan_batch.orchestrator.schedule.scheduler import Order
from cudasan_batch.workers.model.gpu import WorkerInfo
from cudasan_batch.workers.node.shipping.model import ShippingError
from cudasan_batch.workers.node.worker import Setup
from cudasan_batch.workers.suites.model import Source

from .executor import Joined, Left, Updated, WorkerEvent, worker_call
from .ray_actor import actor_class
from .supply import Supplier
from .target import Placement

_NODE_LIST_SECONDS = 1.0

#: Actors that may die before they have joined, one after another, before none is asked for again.
_MAX_START_FAILURES = 10


class _State(Enum):
    #: It is waiting for a GPU, or starting.
    ASKED = auto()
    #: It has its GPU, and its node is getting the suites.
    SUPPLYING = auto()
    WORKING = auto()
    #: It keeps its GPU, so that Ray does not hand us that one again.
    RETIRED = auto()
    #: It gives its GPU back once it has ended its processes.
    LEAVING = auto()


_POLLED = _State.SUPPLYING, _State.WORKING


@dataclass
class _Actor:
    id: int
    handle: Any
    state: _State = _State.ASKED
    name: str = "a GPU"
    #: When it last answered a poll.
    heard: float = 0
    has_worker: bool = False

    def call(self, method: str, *arguments: object) -> Any:
        return self.handle.call.remote(method, pickle.dumps(arguments))


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]


class RayExecutor:
    def __init__(self, setup: Setup, target: Placement, timeout: float) -> None:
        self._setup, self._target, self._timeout = setup, target, timeout
        self._actor_class = actor_class()
        self._actors: dict[int, _Actor] = {}
        self._calls: dict[Any, tuple[_Actor, str]] = {}
        self._ids = itertools.count(1)
        self._counted = self._listened = 0.0
        self._gpus_by_node: dict[str, int] = {}
        self._start_failures = 0
        self._demand = Demand()
        self._suppliers: list[threading.Thread] = []
        self._supplied: queue.SimpleQueue[Joined | Left | SendingFiles] = queue.SimpleQueue()
        self._at_hand = len(target.gpus)

    def _in(self, *states: _State) -> list[_Actor]:
        return [actor for actor in self._actors.values() if actor.state in states]

    @property
    def expecting(self) -> bool:
        self._request_actors()
        placed = len(self._in(*_POLLED, _State.RETIRED))
        room = placed < max(1, sum(self._gpus_by_node.values()))
        return self.supplying or (room and bool(self._in(_State.ASKED)))

    @property
    def supplying(self) -> bool:
        return bool(self._in(_State.SUPPLYING))

    @property
    def can_grow(self) -> bool:
        return bool(self._target.address) and len(self._in(*_POLLED)) != self._target.limit

    def want(self, demand: Demand) -> float:
        if demand.usable > self._demand.usable:
            self._counted = 0
        self._demand, ceiling = demand, demand.ceiling(self._target.limit)
        for actor in self._in(_State.ASKED, _State.SUPPLYING)[::-1]:
            if len(self._in(_State.ASKED, *_POLLED)) > ceiling:
                self.give_back(actor.id)
        return ceiling

    def _count_gpus(self) -> None:
        self._counted = time.monotonic()
        alive = (node for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
        self._gpus_by_node = {
            node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in alive
        }
        if self._target.address:
            free = int(ray.available_resources().get("GPU", 0))
            self._at_hand = len(self._in(*_POLLED)) + free

    def _request_actors(self) -> None:
        if time.monotonic() - self._counted > _NODE_LIST_SECONDS:
            self._count_gpus()
        unfit = len(self._in(_State.RETIRED))
        wanted = self._at_hand - unfit
        if self._target.address:
            wanted = self._demand.to_ask_for(self._target.limit, self._at_hand, unfit)
        lacking = wanted - len(self._in(_State.ASKED, *_POLLED))
        for _ in range(lacking if self._start_failures < _MAX_START_FAILURES else 0):
            actor = _Actor(next(self._ids), self._actor_class.remote())
            self._actors[actor.id] = actor
            joining = actor.handle.join.remote(__version__, pickle.dumps(self._setup))
            self._calls[joining] = actor, "join"

    def send(self, order: Order) -> None:
        self._call(order.worker, *worker_call(order))

    def list_suites(self, id: int, sources: Sequence[Source]) -> None:
        self._call(id, "list_suites", sources)

    def _call(self, id: int, method: str, *arguments: object) -> None:
        if actor := self._actors.get(id):
            self._calls[actor.call(method, *arguments)] = actor, method

    def retire(self, id: int) -> None:
        self._dismiss(id, _State.RETIRED)

    def give_back(self, id: int) -> None:
        self._dismiss(id, _State.LEAVING)

    def _dismiss(self, id: int, state: _State) -> None:
        if not (actor := self._actors.get(id)):
            return
        actor.state, self._counted = state, 0
        if actor.has_worker:
            self._call(id, "close")
        elif state is _State.LEAVING:
            self._kill(actor)

    def _poll(self, actor: _Actor) -> None:
        actor.heard = time.monotonic()
        # Quick updates let a short sweep tune itself. A large cluster would flood the driver.
        self._call(actor.id, "poll", min(1.0, max(0.1, len(self._in(*_POLLED)) / 100)))

    def _kill(self, actor: _Actor) -> None:
        del self._actors[actor.id]
        actor.state, self._counted = _State.LEAVING, 0
        self._calls = {call: each for call, each in self._calls.items() if each[0] is not actor}
        ray.kill(actor.handle)

    def _lose(self, actor: _Actor, cause: str) -> Left:
        self._kill(actor)
        # Its GPU may be why, so its replacement runs the canaries again.
        self._setup = replace(self._setup, canaries_passed=frozenset())
        self._start_failures += not actor.has_worker
        return Left(actor.id, actor.name, cause, died=True)

    def _leave_out(self, actor: _Actor, cause: str) -> Left:
        self.retire(actor.id)
        return Left(actor.id, actor.name, cause, died=False)

    def _on_join(self, actor: _Actor, node: str, info: WorkerInfo | str) -> WorkerEvent | None:
        if isinstance(info, str):
            return self._leave_out(actor, info)
        actor.state, actor.has_worker, self._start_failures = _State.WORKING, True, 0
        if node not in self._gpus_by_node:
            self._count_gpus()
        self._poll(actor)
        info = replace(info, gpus_on_host=self._gpus_by_node.get(node) or 1)
        joined = Joined(actor.id, actor.name, node, info)
        if not (supplier := self._target.supplier):
            return joined
        actor.state = _State.SUPPLYING
        thread = threading.Thread(target=self._supply, args=(supplier, actor, joined), daemon=True)
        self._suppliers.append(thread)
        thread.start()
        return None

    def _supply(self, supplier: Supplier, actor: _Actor, joined: Joined) -> None:
        """In a thread. The actor's polls go on meanwhile, and they tell if it dies or hangs."""
        step, announce = partial(self._supply_step, actor), self._supplied.put
        try:
            fault = supplier.supply(joined.node, joined.worker.host, step, announce)
        except Exception as error:  # Otherwise the driver would wait for this thread for ever.
            fault = f"the suites cannot be sent to it: {_last_line(error)}"
            time.sleep(_NODE_LIST_SECONDS)  # If it has died, its poll is to say so first.
        announce(Left(actor.id, actor.name, fault, died=False) if fault else joined)

    @staticmethod
    def _supply_step(actor: _Actor, *arguments: object) -> Any:
        call = None
        while actor.state is _State.SUPPLYING:
            call = call or actor.call("supply", *arguments)
            if ray.wait([call], timeout=0.2)[0]:
                if isinstance(answer := pickle.loads(ray.get(call)), ShippingError):
                    raise answer
                return answer
        raise ShippingError("it has left")

    def _on_supplied(self, event: Joined | Left | SendingFiles) -> WorkerEvent | None:
        if isinstance(event, SendingFiles):
            return event
        if not (actor := self._actors.get(event.id)) or actor.state is not _State.SUPPLYING:
            return None
        if isinstance(event, Left):
            return self._leave_out(actor, event.cause)
        actor.state = _State.WORKING
        return event

    def _on_answer(self, actor: _Actor, method: str, answer: Any) -> WorkerEvent | None:
        if method == "join":
            node, actor.name, info = answer
            return self._on_join(actor, node, info)
        if method == "close" and actor.state is _State.LEAVING:
            self._kill(actor)
        if method != "poll" or actor.state not in _POLLED:
            return None
        if answer.unfit:
            return self._leave_out(actor, answer.unfit)
        self._poll(actor)
        return Updated(actor.id, answer) if actor.state is _State.WORKING else None

    def _answers(self, timeout: float) -> list[WorkerEvent | None]:
        events, calls = list[WorkerEvent | None](), list(self._calls)
        if not calls:
            time.sleep(timeout)
            return []
        ray.wait(calls, timeout=timeout)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            if call not in self._calls:
                continue
            actor, method = self._calls.pop(call)
            try:
                answer = pickle.loads(ray.get(call, timeout=self._timeout))
            except RayError as error:
                if actor.state is _State.LEAVING:
                    self._kill(actor)
                elif actor.state is not _State.RETIRED:
                    events.append(self._lose(actor, _last_line(error)))
                continue
            events.append(self._on_answer(actor, method, answer))
        return events

    def listen(self, timeout: float) -> list[WorkerEvent]:
        self._request_actors()
        away = time.monotonic() - self._listened
        events = self._answers(timeout)
        events += (self._on_supplied(self._supplied.get()) for _ in range(self._supplied.qsize()))
        # Ray takes a minute or more to give up on a frozen node. If it was the driver that
        # stood still, nobody is to blame.
        self._listened = now = time.monotonic()
        for actor in self._in(*_POLLED):
            if away < self._timeout / 2 and now - actor.heard > self._timeout:
                events.append(self._lose(actor, f"no answer for {self._timeout:g} s"))
        return list(filter(None, events))

    def close(self) -> None:
        for actor in self._actors.values():
            actor.state = _State.LEAVING
        if closing := [each.call("close") for each in self._actors.values() if each.has_worker]:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        for thread in self._suppliers:  # One that is still reading files will call Ray no more.
            thread.join(1)
