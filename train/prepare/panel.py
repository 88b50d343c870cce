"""Which channel of a file holds which marker. They are matched by metal tag or by name, never by position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from multivstain.errors import MvsError
from multivstain.markers import is_nuclear, plain_marker, position_of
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

    @property
    def has_tag(self) -> bool:
        return self.tag != self.name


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
        chosen_names = [channel.name for channel in chosen]
        for name in chosen_names:
            if position_of(name, chosen_names) is None:
                raise _ambiguous(name, _spelt_like(name, chosen))
        return chosen

    def nuclear(self, names: Sequence[str] | None, *, needed: bool = True) -> list[Channel]:
        """The channels with these names, or for None those named like a nuclear stain. Kept ones are preferred."""
        if names is not None:
            return [self._named(name) for name in names]
        found = [channel for channel in self.channels if is_nuclear(channel.name) or is_nuclear(channel.tag)]
        if found:
            kept = [channel for channel in found if channel in (self.kept or ())]
            return kept or found
        if not needed:
            return []
        raise MvsError(f"No channel is named like a nuclear stain.\nName one with --nuclear: {_listed(self.channels)}.")

    def renamed(self, channel: Channel) -> Channel:
        """With the panel's name for its tag, if there is one."""
        return next((own for own in self.channels if _plain_tag(own.tag) == _plain_tag(channel.tag)), channel)

    def _named(self, name: str) -> Channel:
        position = position_of(name, [channel.name for channel in self.channels])
        if position is not None:
            return self.channels[position]
        if namesakes := _spelt_like(name, self.channels):
            raise _ambiguous(name, namesakes)
        found = [channel for channel in self.channels if _plain_tag(channel.tag) == _plain_tag(name)]
        if len(found) > 1:
            raise _ambiguous(name, found)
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
        first_line = lines.setdefault(_plain_tag(channel.tag), row.line)
        if first_line != row.line:
            raise row.error(f"channel {channel.tag} is also on line {first_line}.\nGive each metal tag one line.")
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
    if not found:
        return None
    mass = int(found[2] or found[3])
    return mass if mass in _MASSES else None


def positions(wanted: Sequence[Channel], held: Sequence[Channel], source: str) -> list[int]:
    """Where each wanted channel lies among those `held` by the file `source`."""
    result = []
    for channel in wanted:
        found = _with_its_tag(channel, held) or _with_its_name(channel, held, wanted)
        if len(found) != 1:
            raise MvsError(
                f"{source} has {'more than one' if found else 'no'} channel {_listed([channel])}; "
                f"it has {_listed(held)}.\nCorrect the panel, or choose other --markers."
            )
        result.append(found[0])
    return result


def _with_its_tag(channel: Channel, held: Sequence[Channel]) -> list[int]:
    tag = _plain_tag(channel.tag)
    return [position for position, other in enumerate(held) if other.has_tag and _plain_tag(other.tag) == tag]


def _with_its_name(channel: Channel, held: Sequence[Channel], wanted: Sequence[Channel]) -> list[int]:
    """A name counts only where one side has no tag to contradict it. Such a name may itself be a metal tag."""
    candidates = {position: other for position, other in enumerate(held) if not (other.has_tag and channel.has_tag)}
    if same := [position for position, other in candidates.items() if _labels(other) & _labels(channel)]:
        return same
    # Each name is looked up among all that are wanted, so that a file's CD8a cannot serve as both CD8a and CD8.
    wanted_names = [each.name for each in wanted]
    own = wanted.index(channel)
    return [position for position, other in candidates.items() if position_of(other.name, wanted_names) == own]


def _labels(channel: Channel) -> set[str]:
    return {_plain_tag(channel.tag), _plain_tag(channel.name)}


def _spelt_like(name: str, channels: Sequence[Channel]) -> list[Channel]:
    return [channel for channel in channels if plain_marker(channel.name) == plain_marker(name)]


def _is_kept(row: Row) -> bool:
    text = row.text("keep").casefold()
    if text not in _YES + _NO:
        raise row.error(f"keep is {text!r}.\nWrite 1 or 0.")
    return text in _YES


def _plain_tag(tag: str) -> str:
    """Every spelling of Pr141 becomes pr141. Any other text only loses its case."""
    text = tag.casefold().strip()
    found = _TAG.fullmatch(text)
    if not found:
        return text
    element = found[1] or found[4]
    mass = found[2] or found[3]
    return f"{element}{mass}"


def _listed(channels: Sequence[Channel]) -> str:
    return ", ".join(f"{channel.name} ({channel.tag})" if channel.has_tag else channel.name for channel in channels)


def _ambiguous(name: str, channels: Sequence[Channel]) -> MvsError:
    tags = ", ".join(channel.tag for channel in channels)
    return MvsError(f"{name} names more than one channel: {tags}.\nGive each its own name in a --panel.")
