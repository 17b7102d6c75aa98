"""Who owns a file, by a CODEOWNERS file as GitHub and GitLab read it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import RegexPattern

#: The first that exists is the one that counts.
_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS")
#: GitLab's heading of a section, which may give the section's default owners.
_SECTION = re.compile(r"\^?\[(?P<name>[^\]]+)\](?:\[\d+\])?(?P<owners>\s.*)?")
#: A backslash lets a pattern hold a space.
_RULE = re.compile(r"(?P<pattern>(?:\\.|\S)+)(?P<owners>.*)")


@dataclass(frozen=True)
class _Rule:
    section: str
    pattern: "RegexPattern"
    owners: tuple[str, ...]


def _compile(text: str) -> "RegexPattern | None":
    """Return None for a pattern that is invalid or starts with `!`, since GitHub skips those."""
    # Unlike git's own dialect, this one limits `docs/*` to the directory's own files.
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    try:
        pattern = GitIgnoreBasicPattern(text)
    except (ValueError, re.error):
        return None
    return pattern if pattern.include else None


def _owners(text: str) -> tuple[str, ...]:
    before_comment = text.partition("#")[0]
    return tuple(word for word in before_comment.split() if "@" in word)


class CodeOwners:
    def __init__(self, text: str) -> None:
        self.rules: list[_Rule] = []
        section = ""
        default_owners: tuple[str, ...] = ()
        for line in map(str.strip, text.splitlines()):
            heading = _SECTION.fullmatch(line)
            rule = _RULE.fullmatch(line)
            if heading:
                section = heading["name"].lower()
                default_owners = _owners(heading["owners"] or "")
            elif rule and not line.startswith("#"):
                pattern = _compile(rule["pattern"])
                owners = _owners(rule["owners"]) or default_owners
                if pattern:
                    self.rules.append(_Rule(section, pattern, owners))

    def of(self, path: str) -> list[str]:
        """Return the owners of a path in the repository. In each section, the last match wins."""
        matching = [rule for rule in self.rules if rule.pattern.match_file(path)]
        by_section = {rule.section: rule.owners for rule in matching}
        return list(dict.fromkeys(owner for owners in by_section.values() for owner in owners))


def read_codeowners(root: str) -> CodeOwners:
    """Read the repository's CODEOWNERS, if it has one. Raises OSError if it cannot be read."""
    for place in _PLACES:
        path = Path(root, place)
        if path.is_file():
            return CodeOwners(path.read_text("utf-8-sig", "replace"))
    return CodeOwners("")
