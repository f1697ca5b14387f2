"""Making a communicator from some of the ranks of another: `create_sub_comm` and `split`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from hcomm._ops import collectives
from hcomm._ops.arrays import checked_integer, checked_rank
from hcomm._ops.jobs import Job
from hcomm._state import process
from hcomm._state.state import CommunicatorState, StateFactory
from hcomm_proto.config.settings import Config, Settings
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import InvalidArgumentError


def create(
    parent: CommunicatorState, ranks: Iterable[int], name: str | None, config: Config | None, new_state: StateFactory
) -> CommunicatorState:
    """Joins the sub-communicator of `ranks`, or gives the one that `recover` has already restored."""
    parent.queue.check_open()
    if not isinstance(ranks, Iterable):
        raise InvalidArgumentError(f"ranks={ranks!r:.100} must be a list of ranks")
    own_rank, size = parent.place
    members = [checked_rank(rank, "ranks entry", size) for rank in ranks]
    settings = _inherited_settings(parent, config).updated(Config(name=name))
    origin = parent.origin.of_sub(members, parent.rank_table, own_rank)
    for sub in process.of_same_world(parent):
        if settings.name in sub.recovered_as and sub.origin.members == origin.members:
            sub.recovered_as = ()
            return sub
    if own_rank in members:
        process.check_name_is_free(settings.name, members.index(own_rank))
    return new_state(parent.session.create_sub(members, settings), settings, origin)


def gather_split_choices(parent: CommunicatorState, color: Any, key: Any, config: Config | None) -> Job[Array]:
    """The first step of `split`: a job that gives a row for each rank, of (has a color, color, key)."""
    try:
        _inherited_settings(parent, config)
        numbers = [
            0 if value is None else checked_integer(value, name) for name, value in (("color", color), ("key", key))
        ]
        if max(map(abs, numbers)) >= 1 << 63:
            raise InvalidArgumentError(f"color={color} and key={key} must fit in 64 bits, signed")
    except InvalidArgumentError as error:
        parent.queue.refuse("split", error)
        raise
    choice = [color is not None, numbers[0], parent.place.rank if key is None else numbers[1]]
    return collectives.all_gather(parent.place, np.array(choice, np.int64), label="split")


def split_members(choices: Array, own_rank: int) -> list[int]:
    """The second step of `split`: the ranks with this rank's color, in their new order. Empty if it has no color."""
    has_color, color, _ = choices[own_rank]
    if not has_color:
        return []
    members = [rank for rank, choice in enumerate(choices) if choice[0] and choice[1] == color]
    return sorted(members, key=lambda rank: choices[rank][2])


def _inherited_settings(parent: CommunicatorState, config: Config | None) -> Settings:
    return dataclasses.replace(parent.settings, name="").updated(config)
