"""What the page may ask of the server."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Um = Annotated[float, Meta(ge=-1e7, le=1e7)]
Share = Annotated[float, Meta(ge=0, le=1)]
Side = Annotated[int, Meta(ge=1, le=4096)]
Index = Annotated[int, Meta(ge=0)]


class Lit(Struct, frozen=True):
    channel: Index
    colour: Annotated[str, Meta(pattern=r"^#[0-9A-Fa-f]{6}\Z")]
    top: Annotated[float, Meta(ge=0.001, le=1)]


class Look(Struct, frozen=True, kw_only=True):
    """One picture. `by_marker` colours the cells by whether they are positive for that channel, and not by type.

    `dragged` is a channel and a threshold that is not yet let go.
    """

    left_um: Um
    top_um: Um
    um: Annotated[float, Meta(ge=0.005, le=1e4)]
    width: Side
    height: Side
    base: Literal["he", "stain", "both"]
    lights: Annotated[tuple[Lit, ...], Meta(max_length=256)] = ()
    opacity: Share = 0.8
    outlines: Literal["none", "cells", "nuclei"] = "none"
    hidden_types: tuple[str, ...] = ()
    by_marker: Index | None = None
    dragged: tuple[Index, Share] | None = None
    layer: Literal["none", "compartments", "trust"] = "none"
    regions: bool = True


class Figure(Struct, frozen=True):
    """Pictures of one size, side by side."""

    looks: Annotated[list[Look], Meta(min_length=1, max_length=2)]


class Point(Struct, frozen=True):
    x_um: Um
    y_um: Um


class Threshold(Struct, frozen=True):
    channel: Index
    value: Share | None


class NewRegion(Struct, frozen=True):
    name: Annotated[str, Meta(max_length=200)]
    kind: Literal["tumour", "ignore", ""]
    points_um: Annotated[list[tuple[Um, Um]], Meta(max_length=50_000)]


class OldRegion(Struct, frozen=True):
    key: str


class Saving(Struct, frozen=True):
    replace: bool = False


class Nothing(Struct, frozen=True):
    pass
