"""Loaded into verl's workers in place of the spy. It breaks the shared prompt on the second rank."""

import os

import spy  # noqa: F401

from orarl.models.passes import sharing
from orarl.models.passes.packing import pack


def pack_one_place_off(rows):
    packed = pack(rows)
    return packed._replace(places=packed.places.roll(1))


if os.environ.get("RANK") == "1":
    sharing.pack = pack_one_place_off
