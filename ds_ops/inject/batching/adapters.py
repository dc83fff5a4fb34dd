"""The adapters among which the requests of a `Batcher` pick."""

from collections.abc import Mapping
from typing import Any

from ds_ops.batching.adapters import BASE_MODEL, AdapterNames
from ds_ops.loading.adapters.decoder import Adapter, OwnAdapters, with_adapters
from ds_ops.loading.adapters.folder import open_folder, read_folder
from ds_ops.loading.adapters.wrappers import unknown_adapter, wrappers_in
from ds_ops.loading.family import Family
from ds_ops.loading.reader import Unserved
from ds_ops.models.decoder import Decoder


def check_folders(folders: Mapping[str, Any]) -> None:
    """Finds the faults that need no model, which takes long to load."""
    for name, folder in folders.items():
        try:
            open_folder(folder)
        except ValueError as error:
            raise ValueError(f"the adapter {name!r} cannot be used: {error}") from None


class AdapterChoice:
    """Those in folders, and those that the model has now. Number 0 is whatever is active in the model."""

    def __init__(self, folders: Mapping[str, Any], model: Any, family: Family, decoder: Decoder) -> None:
        """Raises `Unserved`, which the other ranks hear of."""
        self._body, self._family = family.body_of(model), family
        own = {name: unknown_adapter(self._body, family, [name]) for name in self._own_names()}
        self._own = [name for name, obstacle in own.items() if obstacle is None]
        self._stored: dict[str, Adapter] = {BASE_MODEL: {}} if self._own else {}
        for name, folder in folders.items():
            try:
                if not isinstance(name, str) or name in ("", BASE_MODEL, *own):
                    raise ValueError("its name is taken, empty or no text: give it another")
                self._check_unmerged()
                self._stored[name] = read_folder(folder, model, family, decoder)
            except (ValueError, OSError) as error:
                raise Unserved(f"the adapter {name!r} cannot be used: {error}") from None
        numbers = {name: number for number, name in enumerate([*self._own, *self._stored], 1)}
        self.names = AdapterNames(numbers, {name: obstacle for name, obstacle in own.items() if obstacle})

    def decoder(self, active: Decoder) -> Decoder | None:
        """The model's decoder with all of them, as their weights are now. None if there is nothing to pick."""
        if not self.names.numbers:
            return None
        body, family, present = self._body, self._family, self._own_names()
        for name in self._own:
            if obstacle := unknown_adapter(body, family, [name]) if name in present else "it is gone":
                raise ValueError(f"the adapter {name!r} has changed ({obstacle}): make a new Batcher")
        reader = OwnAdapters(body, active.dtype)
        adapters = [reader.read(), *(reader.read([name]) for name in self._own), *self._stored.values()]
        reader.refresh()
        return with_adapters(active, body, family, adapters)

    def _check_unmerged(self) -> None:
        for wrapper in wrappers_in(self._body).values():
            if wrapper.merged:
                raise ValueError(
                    f"the adapter {wrapper.merged_adapters[0]!r} is merged into the weights, and would act beside it: "
                    "call unmerge_adapter(), or merge_and_unload() to keep it"
                )

    def _own_names(self) -> list[str]:
        return list(dict.fromkeys(name for wrapper in wrappers_in(self._body).values() for name in wrapper.lora_A))
