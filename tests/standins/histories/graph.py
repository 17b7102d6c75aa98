"""The commits and branches that a history's steps lead to, without git."""

from dataclasses import dataclass

from .steps import MAIN, Commit, ForcePush, Land, Switch


@dataclass(frozen=True)
class Node:
    number: int
    facts: frozenset
    #: The numbers of the first parent, and of the merged commit if there is one.
    parents: tuple = ()
    ancestors: frozenset = frozenset()

    def contains(self, other):
        return other.number == self.number or other.number in self.ancestors


class Graph:
    def __init__(self):
        self.nodes = [Node(0, frozenset())]
        self.branch = MAIN
        self.tips = {MAIN: self.nodes[0]}

    @property
    def head(self):
        return self.tips[self.branch]

    @property
    def parent(self):
        return self.nodes[self.head.parents[0]] if self.head.parents else None

    def take(self, step):
        match step:
            case Commit(adds, removes):
                self._commit((self.head.facts - removes) | adds, self.head)
            case Switch(branch):
                self.tips.setdefault(branch, self.head)
                self.branch = branch
            case ForcePush() if self.parent:
                self.tips[self.branch] = self.parent
            case Land(fast_forward):
                self._land(fast_forward=fast_forward)

    def _commit(self, facts, *parents):
        numbers = tuple(parent.number for parent in parents)
        ancestors = frozenset(numbers).union(*(parent.ancestors for parent in parents))
        self.nodes.append(Node(len(self.nodes), facts, numbers, ancestors))
        self.tips[self.branch] = self.nodes[-1]

    def _land(self, *, fast_forward):
        theirs = self.head
        self.branch = MAIN
        ours = self.head
        if ours.contains(theirs):
            return
        if fast_forward and theirs.contains(ours):
            self.tips[MAIN] = theirs
            return
        shared = [node for node in self.nodes if ours.contains(node) and theirs.contains(node)]
        at_fork = shared[-1].facts
        undone = at_fork - theirs.facts
        self._commit((ours.facts - undone) | (theirs.facts - at_fork), ours, theirs)
