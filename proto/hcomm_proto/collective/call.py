"""The call descriptor: everything about a collective but its data."""

import hashlib
import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from hcomm_proto.dtypes import BYTE, WIDE, WIDE_NAME, WIDE_REDUCTIONS, DType, reducible_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.limits import LABEL_CHARS_MAX
from hcomm_proto.ops import REDUCING_OPS, ROOTED_OPS, SCAN_OPS, SINGLE_PART_OPS, Op, part_counts
from hcomm_proto.v1 import common_pb2

SIGNATURE_BYTES = 16
_SHOWN_COUNTS_MAX = 16
_WIDE_OPS = REDUCING_OPS & SINGLE_PART_OPS
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 cannot carry one.


@dataclass(eq=False)
class Call:
    """A checked `Call` of v1/common.proto, which explains its fields. It is cached, so it must never be changed."""

    op: Op
    dtype: str = ""
    item_bytes: int = 1
    count: int = 0
    reduction: str = ""
    root: int = 0
    label: str = ""
    counts: tuple[int, ...] = ()
    send_counts: tuple[int, ...] = ()
    recv_counts: tuple[int, ...] = ()
    preamble_of: str = ""

    # The dtype in which the engine sees the parts: the call's own for a reduction, and bytes for anything else.
    wire_dtype: DType = field(init=False)
    # A hash that ranks compare. It is equal on all of them exactly if their calls match.
    signature: bytes = field(init=False)
    # Calls with equal keys run the same schedule, so a lane caches its work under this.
    plan_key: str = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or len(self.label) > LABEL_CHARS_MAX or _SURROGATE.search(self.label):
            raise InvalidArgumentError(
                f"label={self.label!r:.300} must be text of at most {LABEL_CHARS_MAX} characters"
            )
        if self.op in SCAN_OPS and self.reduction == "avg":
            raise NotSupportedError("a scan has no op='avg'; use op='sum', and divide by the number of ranks added up")
        self.wire_dtype = BYTE
        if self.op in REDUCING_OPS:
            is_wide = self.dtype == WIDE_NAME and self.reduces_wide
            self.wire_dtype = WIDE if is_wide else reducible_dtype(self.dtype, self.reduction)
            self.item_bytes = self.wire_dtype.itemsize
        shared = (self.op.value, *self._compared_element, self.count, self.reduction, self.root, self.counts)
        self.plan_key = repr((shared, self.dtype, self.send_counts, self.recv_counts))
        compared = ascii((shared, self.has_own_counts, self.label, self.preamble_of))
        self.signature = hashlib.blake2b(compared.encode(), digest_size=SIGNATURE_BYTES).digest()

    @property
    def has_own_counts(self) -> bool:
        """Whether each rank knows the sizes of only its own parts."""
        return bool(self.send_counts or self.recv_counts)

    @property
    def reduces_wide(self) -> bool:
        """Whether it adds or multiplies one integer, which the ranks then exchange in 128 bits."""
        is_one_integer = self.count == 1 and self.dtype in ("int64", WIDE_NAME)
        return is_one_integer and self.op in _WIDE_OPS and self.reduction in WIDE_REDUCTIONS

    @property
    def _compared_element(self) -> tuple[str, int]:
        """The dtype and its size, as ranks compare them. A Python int matches an int64."""
        return ("int64", 8) if self.reduces_wide else (self.dtype, self.item_bytes)

    def part_bytes(self, rank: int, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes of `rank`'s input parts and of its output parts."""
        if self.has_own_counts:
            rows = self.send_counts, self.recv_counts
        elif self.counts:
            own = (self.counts[rank],)
            rows = (own, self.counts) if self.op is Op.ALL_GATHER else (self.counts, own)
        else:
            inputs, outputs = part_counts(self.op, rank, size, self.root)
            rows = (1,) * inputs, (1,) * outputs
        row_bytes = self.count * self.item_bytes
        return tuple(n * row_bytes for n in rows[0]), tuple(n * row_bytes for n in rows[1])

    def check_fits(self, size: int) -> None:
        """Raises `InvalidArgumentError` if the root, the counts or the total size are impossible for `size` ranks."""
        if not 0 <= self.root < size:
            raise InvalidArgumentError(f"root={self.root} is out of range: ranks run from 0 to {size - 1}")
        takes_counts = self.op in (Op.ALL_GATHER, Op.REDUCE_SCATTER)
        lengths = {
            Op.ALL_TO_ALL: [(size, size)],
            Op.GATHER: [(1, size), (1, 0)],
            Op.SCATTER: [(size, 1), (0, 1)],
        }.get(self.op, [])
        if len(self.counts) not in (0, size * takes_counts) or (
            self.has_own_counts and (len(self.send_counts), len(self.recv_counts)) not in lengths
        ):
            raise InvalidArgumentError(f"{self} needs one count for each of the {size} ranks, or none")
        even_rows = 1 if self.op in SINGLE_PART_OPS else size
        rows = max(sum(self.counts), sum(self.send_counts), sum(self.recv_counts)) or even_rows
        if rows * self.count * self.item_bytes > sys.maxsize:
            raise InvalidArgumentError(f"{self} is larger than any array can be; check its counts")

    def check_own_counts(self, rank: int, size: int) -> None:
        """Raises `InvalidArgumentError` unless `send_counts` and `recv_counts` are possible on `rank`.

        The executor relies on that: it finds parts by their number, and copies the one that a rank sends itself.
        """
        if not self.has_own_counts:
            return
        sent, received = self.send_counts, self.recv_counts
        inputs, outputs = part_counts(self.op, rank, size, self.root)
        if (len(sent), len(received)) != (inputs, outputs):
            raise InvalidArgumentError(f"on rank {rank}, {self} needs {inputs} send_counts and {outputs} recv_counts")
        if sent and received and sent[rank if inputs > 1 else 0] != received[rank if outputs > 1 else 0]:
            raise InvalidArgumentError(f"in {self}, rank {rank} must receive from itself as many rows as it sends")

    def __str__(self) -> str:
        uneven = bool(self.counts) or self.has_own_counts
        details = []
        if self.op is not Op.BARRIER and not self.preamble_of:
            details += [self._compared_element[0], f"{'row' if uneven else 'count'}={self.count}"]
        if self.counts:
            more = ", ..." if len(self.counts) > _SHOWN_COUNTS_MAX else ""
            details.append(f"counts=[{', '.join(map(str, self.counts[:_SHOWN_COUNTS_MAX]))}{more}]")
        if self.reduction:
            details.append(f"op={self.reduction}")
        if self.op in ROOTED_OPS:
            details.append(f"root={self.root}")
        if self.label:
            details.append(f"label={self.label!r}")
        return f"{self.preamble_of or self.op + '_v' * uneven}({', '.join(details)})"

    @cached_property
    def proto(self) -> common_pb2.Call:
        fields = {name: getattr(self, name) for name in common_pb2.Call.DESCRIPTOR.fields_by_name}
        return common_pb2.Call(**fields)

    @classmethod
    def from_proto(cls, message: common_pb2.Call) -> Self:
        return cls(
            find_op(message.op),
            message.dtype,
            message.item_bytes,
            message.count,
            message.reduction,
            message.root,
            message.label,
            tuple(message.counts),
            tuple(message.send_counts),
            tuple(message.recv_counts),
            message.preamble_of,
        )


def find_op(name: str) -> Op:
    try:
        return Op(name)
    except ValueError:
        raise InvalidArgumentError(f"{name!r} is not a basic collective; use one of {', '.join(Op)}") from None
