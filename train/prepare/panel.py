"""Which channel of a file holds which marker. They are matched by metal tag or by name, never by position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.slides.colours import is_nuclear
from multivstain.tables import Row, read_table

_ALIASES = {
    "channel": ("metal_tag", "metal", "tag"),
    "name": ("clean_target", "target", "marker"),
    "keep": ("full",),
}
# What a mass cytometer can detect.
_MASSES = range(75, 210)
_YES = ("1", "1.0", "1,0", "true", "yes", "x")
_NO = ("0", "0.0", "0,0", "false", "no", "")
# As in Pr141, 141Pr, Pr141Di, Pr(141) and CD3(Pr141Di).
_TAG = re.compile(r"(?:.*\()?(?:([a-z]{1,2})\(?(\d{2,3})\)?|(\d{2,3})([a-z]{1,2}?))(?:di)?\)?")


@dataclass(frozen=True)
class Channel:
    """A file that only names a channel gives that name as its tag too."""

    tag: str
    name: str


@dataclass(frozen=True)
class Panel:
    """`kept` is None where the table has no column keep. One that `is_steinbocks` has that program's own titles."""

    channels: tuple[Channel, ...]
    kept: tuple[Channel, ...] | None = None
    is_steinbocks: bool = False

    def choose(self, names: Sequence[str] | None) -> list[Channel]:
        """The channels with these names or tags, or for None all that are kept."""
        chosen = (self.kept or self.channels) if names is None else [self._named(name) for name in names]
        chosen = list(dict.fromkeys(chosen))
        for channel in chosen:
            if len(twins := [other.tag for other in chosen if other.name.casefold() == channel.name.casefold()]) > 1:
                raise _ambiguous(channel.name, twins)
        return chosen

    def nuclear(self, names: Sequence[str] | None, *, needed: bool = True) -> list[Channel]:
        if names is not None:
            return list(map(self._named, names))
        if found := [channel for channel in self.channels if is_nuclear(channel.name) or is_nuclear(channel.tag)]:
            return [channel for channel in found if channel in (self.kept or ())] or found
        if not needed:
            return []
        raise MvsError(f"No channel is named like a nuclear stain.\nName one with --nuclear: {_listed(self.channels)}.")

    def renamed(self, channel: Channel) -> Channel:
        """With the panel's name for its tag, if there is one."""
        return next((own for own in self.channels if _plain(own.tag) == _plain(channel.tag)), channel)

    def _named(self, name: str) -> Channel:
        found = [channel for channel in self.channels if channel.name.casefold() == name.casefold()]
        found = found or [channel for channel in self.channels if _plain(channel.tag) == _plain(name)]
        if len(found) > 1:
            raise _ambiguous(name, [channel.tag for channel in found])
        if not found:
            raise MvsError(f"There is no channel {name}.\nChoose from {_listed(self.channels)}.")
        return found[0]


def read_panel(path: Path) -> Panel:
    rows = read_table(path, required=["channel"], present=["name"], aliases=_ALIASES)
    channels = [Channel(row.text("channel"), row.text("name") or row.text("channel")) for row in rows]
    if not rows:
        raise MvsError(f"{path} lists no channel.\nAdd a line for each metal tag.")
    lines: dict[str, int] = {}
    for row, channel in zip(rows, channels, strict=True):
        if re.search("[\x00-\x1f]", channel.name):
            raise row.error(f"the name {channel.name!r} holds a control character.\nType it again.")
        if (first := lines.setdefault(_plain(channel.tag), row.line)) != row.line:
            raise row.error(f"channel {channel.tag} is also on line {first}.\nGive each metal tag one line.")
    is_steinbocks = all(rows[0].title(column).casefold() == column for column in _ALIASES)
    if "keep" not in rows[0].cells:
        return Panel(tuple(channels), None, is_steinbocks)
    kept = tuple(channel for row, channel in zip(rows, channels, strict=True) if _is_kept(row))
    if not kept:
        raise MvsError(f"{path} keeps no channel.\nWrite 1 in the column keep for each marker.")
    return Panel(tuple(channels), kept, is_steinbocks)


def mass_of(tag: str) -> int | None:
    """None for what is no metal tag, such as the dye AF488."""
    found = _TAG.fullmatch(tag.casefold().strip())
    return mass if found and (mass := int(found[2] or found[3])) in _MASSES else None


def positions(wanted: Sequence[Channel], held: Sequence[Channel], source: str) -> list[int]:
    """Where each wanted channel lies among those `held` by the file `source`."""
    result = []
    for channel in wanted:
        found = [
            i for i, other in enumerate(held) if other.tag != other.name and _plain(other.tag) == _plain(channel.tag)
        ]
        # A name counts only where one side has no tag to contradict it.
        found = found or [
            i
            for i, other in enumerate(held)
            if (other.tag == other.name or channel.tag == channel.name)
            and {_plain(other.tag), _plain(other.name)} & {_plain(channel.tag), _plain(channel.name)}
        ]
        if len(found) != 1:
            raise MvsError(
                f"{source} has {'more than one' if found else 'no'} channel {_listed([channel])}; "
                f"it has {_listed(held)}.\nCorrect the panel, or choose other --markers."
            )
        result.append(found[0])
    return result


def _is_kept(row: Row) -> bool:
    if (text := row.text("keep").casefold()) not in _YES + _NO:
        raise row.error(f"keep is {text!r}.\nWrite 1 or 0.")
    return text in _YES


def _plain(tag: str) -> str:
    text = tag.casefold().strip()
    found = _TAG.fullmatch(text)
    return f"{found[1] or found[4]}{found[2] or found[3]}" if found else text


def _listed(channels: Sequence[Channel]) -> str:
    return ", ".join(c.name if c.tag == c.name else f"{c.name} ({c.tag})" for c in channels)


def _ambiguous(name: str, tags: Sequence[str]) -> MvsError:
    return MvsError(f"{name} names more than one channel: {', '.join(tags)}.\nGive each its own name in a --panel.")
