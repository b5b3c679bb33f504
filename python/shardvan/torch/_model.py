"""A model's state, under names that no wrapper, rank or sharding changes."""

import copy
from collections import OrderedDict, defaultdict
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from .._errors import Invalid
from ._state import Loading, Saving
from ._transfer import converts, local_of, memory_of
from ._values import Packer, unpack

_CHECKPOINTED = "_checkpoint_wrapped_module"  # is in a module's path, but not in its keys
_USUAL_METADATA = {"version": 1}


def _unwrapped(model: nn.Module, key: str) -> str:
    kept, module = [], model
    for part in key.split("."):
        is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
        if part not in ("_orig_mod", _CHECKPOINTED) and not (is_parallel and part == "module"):
            kept.append(part)
        children = getattr(module, "_modules", {})
        inner = children[part] if part in children else None  # noqa: SIM401, TorchScript has no get
        module = module if inner is None else inner
    return ".".join(kept)


def _owners(name: str) -> list[str]:
    """The names of the modules that an entry may belong to, innermost first."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _has_own_loader(module: nn.Module) -> bool:
    """Whether its loading may take other keys and shapes than its state_dict has now."""
    steps = [
        module.load_state_dict,
        module._load_from_state_dict,
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    usual = ("torch.nn.modules.", "torch.distributed.")
    return any(not str(getattr(step, "__module__", "")).startswith(usual) for step in steps)


def _identity(tensor: torch.Tensor) -> object:
    """A key that is the same for a tensor and for its detached aliases."""
    if is_lazy(tensor) or tensor.layout is not torch.strided:
        return id(tensor)
    local = local_of(tensor)
    return memory_of(local), local.storage_offset(), local.shape, local.stride(), local.dtype


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise Invalid(f"the model is a {type(model).__name__}, not a torch.nn.Module")
        self._model, self._state = model, model.state_dict()
        self._keys = {_unwrapped(model, key): key for key in self._state}
        self._entries = {name: self._state[key] for name, key in self._keys.items()}
        self._metadata = getattr(self._state, "_metadata", {})
        self._aliases: dict[object, list[str]] = defaultdict(list)
        for name, value in self._entries.items():
            if isinstance(value, torch.Tensor) and not _is_extra_state(name):
                self._aliases[_identity(value)].append(name)
        self._own_names: dict[int, list[str]] = defaultdict(list)
        for key, param in model.named_parameters(remove_duplicate=False):
            self._own_names[id(param)].append(_unwrapped(model, key))
        # For a load: the entries to unpack, those to leave out, and the copies that `undo` needs.
        self._anew: list[str] = []
        self._absent: list[str] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._before: dict[str, Any] | None = None
        self._watched: set[int] = set()  # the memory of entries that a module's own loader may read

    def names_of(self, param: torch.Tensor) -> list[str]:
        """Its keys in the state_dict, of which a tied weight has several; else its other names."""
        own, aliases = self._own_names[id(param)], self._aliases[_identity(param)]
        return sorted(aliases, key=lambda name: name not in own) or own

    def has_tensor(self, tensor: torch.Tensor) -> bool:
        return bool(self._aliases.get(_identity(tensor)))

    def entry(self, name: str) -> Any:
        return self._entries.get(name)

    def add_to(self, saving: Saving) -> None:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        for key, buffer in buffers.items():
            saving.buffers.update([_unwrapped(self._model, key), *self._aliases[_identity(buffer)]])
        for name, value in self._entries.items():
            if is_lazy(value):
                raise Invalid(f"{name}: it is lazy and has no value yet; run the model once first")
            saving.add(name, value)
        modules = {_unwrapped(self._model, path): each for path, each in self._metadata.items()}
        for name, metadata in modules.items():
            if metadata != _USUAL_METADATA:
                packer = Packer(f"_metadata/{name}", saving.tensors)
                saving.contents.modules[name] = packer.pack(metadata)

    def note_places(self, saving: Saving) -> None:
        """Say where the tensors belong that are no parameter or buffer of the model."""
        sharded = {
            (value.shape, value.device_mesh, value.placements): name
            for name, value in self._entries.items()
            if isinstance(value, DTensor) and not _is_extra_state(name)
        }
        for name, tensor in saving.tensors.items():
            if name in self._entries and not _is_extra_state(name) and name not in saving.buffers:
                continue
            place = "cuda" if tensor.is_cuda else None
            if isinstance(tensor, DTensor):
                place = sharded.get((tensor.shape, tensor.device_mesh, tensor.placements), place)
            if place is not None:
                saving.contents.places[name] = place

    def prepare(self, loading: Loading) -> None:
        """Entries are filled in place where they fit. Whether other shapes, missing keys and more
        keys are right, only a module with a loader of its own can tell, in `commit`.
        """
        paths, loaders = dict[str, str](), set[str]()
        for path, module in self._model.named_modules(remove_duplicate=False):
            paths[name := _unwrapped(self._model, path)] = path
            if _has_own_loader(module):
                loaders.add(name)
        for name, value in self._entries.items():
            has_loader = not loaders.isdisjoint(_owners(name))
            loading.may_fail |= self._prepare_entry(loading, name, value, has_loader)
            if has_loader and loading.targets.get(name) is value and value is not None:
                self._watched.add(memory_of(value))
        lacking = {owner for name in self._absent for owner in _owners(name)} & loaders
        for name in (*loading.forms, *loading.contents.values) if loaders else ():
            owner = next(owner for owner in _owners(name) if owner in paths)
            if name in self._entries or "/" in name:
                continue
            if owner in loaders or not lacking.isdisjoint(_owners(name)):
                path = [part for part in paths[owner].split(".") if part not in ("", _CHECKPOINTED)]
                self._keys[name] = ".".join([*path, name[len(owner) :].removeprefix(".")])
                self._anew.append(name)
                loading.may_fail = True
        self._unpack(loading)

    def _prepare_entry(self, loading: Loading, name: str, value: Any, has_loader: bool) -> bool:
        """Returns whether only the module's own loader can tell if the saved entry will do."""
        is_weight = isinstance(value, torch.Tensor) and not _is_extra_state(name)
        if not loading.has(name):
            if is_weight and any(
                alias in loading.forms for alias in self._aliases[_identity(value)]
            ):
                return False
            if not has_loader:
                if is_weight:
                    loading.targets[name] = value  # for the error, which suggests a similar name
                else:
                    loading.problems.append(f"{name}: it was not saved")
                return False
            self._absent.append(name)
            return True
        if not is_weight or is_lazy(value) or value.is_conj() or value.is_neg():
            self._anew.append(name)
            return False
        form = loading.forms.get(name)
        fits = form is not None and form.shape == value.shape and converts(form.dtype, value.dtype)
        if fits or (form is not None and not has_loader):
            loading.targets[name] = value
            return False
        self._anew.append(name)
        return True

    def _unpack(self, loading: Loading) -> OrderedDict[str, Any]:
        """The state_dict to load."""
        state = OrderedDict(self._state)
        for name in self._absent:
            del state[self._keys[name]]
        for name in self._anew:
            state[self._keys[name]] = unpack(
                loading.packed(name), self.entry(name), loading.allocate
            )
        metadata = copy.deepcopy(self._metadata)
        for path in metadata if loading.contents.format > 1 else ():
            packed = loading.contents.modules.get(_unwrapped(self._model, path))
            metadata[path] = unpack(packed, None, loading.allocate) or dict(_USUAL_METADATA)
        if metadata:
            vars(state)["_metadata"] = metadata
        return state

    def keep_copy(self, loading: Loading) -> None:
        """Copy to host memory what `undo` or a module's own loader needs of the present values."""
        self._before = copy.copy(self._state) if loading.may_fail else None
        for name, value in self._entries.items():
            if loading.targets.get(name) is value and value is not None:
                if loading.may_fail or memory_of(value) in self._watched:
                    self._copies.append((local_of(value), local_of(value).to("cpu", copy=True)))
            elif (
                self._before is not None and isinstance(value, torch.Tensor) and not is_lazy(value)
            ):
                self._before[self._keys[name]] = value.clone()

    def _take_out(self, state: OrderedDict[str, Any]) -> None:
        """Move filled values from the model into `state`, where a module has its own loader.

        That may read the module's present values, or keep them.
        """
        for key, value in state.items() if self._watched else ():
            is_own = isinstance(value, torch.Tensor) and value is self._state.get(key)
            if is_own and memory_of(value) in self._watched:
                is_sharded = isinstance(value, DTensor)
                state[key] = value.clone() if is_sharded else value.to("cpu", copy=True)
        for tensor, before in self._copies:
            if memory_of(tensor) in self._watched:
                tensor.copy_(before)

    def commit(self, loading: Loading) -> None:
        offered = {self._keys[name] for name in self._anew if name not in self._entries}

        def allow_offered(_: nn.Module, keys: Any) -> None:
            keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if key not in offered]

        with ExitStack() as stack:
            if offered:
                add_hook: Any = self._model.register_load_state_dict_post_hook
                stack.enter_context(add_hook(allow_offered))
            try:
                self._take_out(state := self._unpack(loading))
                self._model.load_state_dict(state)
            except RuntimeError as error:
                raise Invalid(f"the model's load_state_dict has failed: {error}") from error

    def undo(self) -> None:
        """After a `commit` that has failed on any rank. It needs `keep_copy`."""
        for tensor, before in self._copies:
            tensor.copy_(before)
        if self._before is not None:
            with suppress(RuntimeError):  # it has copied all that fits, and the first error stands
                self._model.load_state_dict(self._before)
