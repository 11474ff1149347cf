"""Some ranks that work together, and all that passes between them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal._errors import BackendError, InvalidArgumentError

Parcels = Mapping[int, Sequence[Tensor]]

_RECORD_BYTES = 512


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(
            f"another rank has failed, or did not make this call in time: {error}"
        ) from error


@dataclasses.dataclass
class Transfer:
    """Under way. It keeps its tensors alive."""

    works: Sequence[Any]
    operations: Sequence[Any]
    landings: Sequence[tuple[Tensor, Tensor]]

    def wait(self) -> None:
        """With NCCL it is the current stream that waits."""
        with _talking():
            for work in self.works:
                work.wait()
        for target, on_host in self.landings:
            target.copy_(on_host)
        self.works = self.operations = self.landings = ()


@dataclasses.dataclass(frozen=True)
class Team:
    """A team need not be a whole group, so none has to be created for it."""

    group: Any
    ranks: tuple[int, ...]
    """Of its members, in the default group."""
    index: int
    """Of this rank among them."""

    @classmethod
    def of(cls, group: Any) -> Team:
        """Of a process group, a mesh with one axis, or for None the default group."""
        if not (dist.is_available() and dist.is_initialized()):
            raise InvalidArgumentError(
                "there is no process group. Call torch.distributed.init_process_group first."
            )
        if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
            group = group.get_group()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"group is {group!r}. Pass a process group that this rank is in, or a device mesh "
                "with one axis."
            )
        return cls(group, tuple(dist.get_process_group_ranks(group)), dist.get_rank(group))

    def __len__(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: object) -> Team:
        return self

    def runs(self, size: int) -> tuple[Team, Team]:
        """Cut into runs of `size`: those at this rank's place in every run, and its own run."""
        run, place = divmod(self.index, size)
        return (
            Team(self.group, self.ranks[place::size], run),
            Team(self.group, self.ranks[run * size : (run + 1) * size], place),
        )

    def others(self) -> list[int]:
        return [member for member in range(len(self)) if member != self.index]

    def _backend_for(self, device_type: str) -> str | None:
        pairs = (x.split(":") for x in dist.get_backend_config(self.group).split(","))
        return {kind: backend for kind, backend in pairs}.get(device_type)  # noqa: C416

    def exchange(self, outgoing: Parcels, incoming: Parcels) -> Transfer:
        """Starts to send tensors to other members, and to fill contiguous ones from them."""
        operations, landings = [], []
        for receives, parcels in ((True, incoming), (False, outgoing)):
            for member, tensors in parcels.items():
                for tensor in (x for x in tensors if x.numel() > 0):
                    data = tensor if receives else tensor.contiguous()
                    data = data.as_strided((data.numel(),), (1,)).view(torch.uint8)
                    if data.is_cuda and self._backend_for("cuda") == "gloo":  # It reads the host.
                        data, target = (
                            torch.empty_like(data, device="cpu") if receives else data.cpu(),
                            data,
                        )
                        landings += [(target, data)] if receives else []
                    operation = dist.irecv if receives else dist.isend
                    operations.append(dist.P2POp(operation, data, self.ranks[member], self.group))
        with _talking():
            return Transfer(
                dist.batch_isend_irecv(operations) if operations else [], operations, landings
            )

    def pass_on(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Transfer:
        """To the next member round the ring, and from the last."""
        size = len(self)
        return self.exchange(
            {(self.index + 1) % size: outgoing}, {(self.index - 1) % size: incoming}
        )

    def sum_of(self, x: Tensor) -> Tensor:
        """Of a small tensor, with the same bits on every member."""
        parts = x.new_empty((len(self), *x.shape))
        parts[self.index] = x
        others = self.others()
        self.exchange({m: [x] for m in others}, {m: [parts[m]] for m in others}).wait()
        return parts.sum(0)

    # The rest is for a team that is its whole group.

    def reduce(self, x: Tensor, operation: Any) -> None:
        with _talking():
            dist.all_reduce(x, operation, self.group)

    def raise_to_largest(self, amaxes: Tensor) -> None:
        self.reduce(amaxes, dist.ReduceOp.MAX)

    def collect(self, record: Any, size: int = _RECORD_BYTES) -> list[Any]:
        """Each member's record, which JSON must be able to hold. It waits for a GPU, unless the
        group has a back end for the CPU too."""
        text = json.dumps(record, separators=(",", ":")).encode()
        if len(text) > size:
            text = json.dumps({"_bytes": len(text)}).encode()
        own = torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)
        own = own if self._backend_for("cpu") else own.cuda()
        parts = own.new_empty(len(self), size)
        with _talking():
            dist.all_gather(list(parts), own, self.group)
            records = [json.loads(bytes(row)) for row in parts.tolist()]
        needed = max(x.get("_bytes", 0) if isinstance(x, dict) else 0 for x in records)
        return self.collect(record, needed) if needed else records
