"""Keeps a tensor's memory in place while the engine has its address.

Holding the storage is not enough, since resizing it or moving it to shared memory frees the memory. So a *pinned*
storage hands its memory to a private one, and keeps a pointer that it does not own. torch refuses to resize such a
storage.
"""

from typing import Any

import torch

from hcomm_proto.locks import process_lock

_CPU = torch.device("cpu")
_storage_at = torch._C._construct_storage_from_data_pointer  # noqa: SLF001
_swap_memory = torch.UntypedStorage._swap_data_ptr_

# The garbage collector can finalise a `Work`, and so unpin, on a thread that holds the lock.
_lock = process_lock()
# For each pinned storage, by its id: the owner of its memory, once for each call that uses it.
_owners: dict[int, list[Any]] = {}


def pin(storage: Any) -> Any:
    """Returns the storage, which must be passed to `unpin` once."""
    with _lock:
        if owners := _owners.get(id(storage)):
            owners.append(owners[0])
        elif storage.resizable() or not storage.is_shared():
            owner = _storage_at(storage.data_ptr(), _CPU, storage.nbytes())
            _swap_memory(storage, owner)
            _owners[id(storage)] = [owner]
        else:
            _owners[id(storage)] = [None]
    return storage


def unpin(storage: Any) -> None:
    with _lock:
        owners = _owners[id(storage)]
        owner = owners.pop()
        if not owners:
            del _owners[id(storage)]
            if owner is not None and owner.data_ptr() == storage.data_ptr():  # `share_memory_` moves even this one.
                _swap_memory(storage, owner)


def unpin_all(storages: list[Any]) -> None:
    """Empties the list. Of several threads that call it, each returns only when all are unpinned."""
    with _lock:
        while storages:
            unpin(storages.pop())
