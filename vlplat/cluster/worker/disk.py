"""This machine's downloads and the launches that use them. Both functions block."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlplat.cluster.worker.claims import Claim, current_claims, held_claims
from vlplat.models.hub.gather import gather
from vlplat.models.hub.obtain import find_local
from vlplat.models.hub.repository import HubRef, Snapshot
from vlplat.models.hub.storage import StoredModel, stored_models
from vlplat.models.registry import load_registry
from vlplat.protocol.errors import VlplatError
from vlplat.protocol.models import LaunchOptions


@dataclass(frozen=True)
class LocalDownload:
    source: str
    sizes: dict[str, int]  # see `StoredModel.sizes`
    is_partial: bool
    used_by: list[str]


@dataclass
class _Needs:
    """What one launch reads."""

    name: str
    repositories: dict[str, Path | None] = field(default_factory=dict)  # each one's snapshot, if it is here
    paths: list[Path] = field(default_factory=list)  # its folders, and the files in those that it names

    def add(self, source: str) -> None:
        if not (path := Path(source)).is_absolute():
            self.repositories.setdefault(HubRef(source).repository, None)
        else:
            self.paths += [path, *path.glob("*")]

    def uses(self, model: StoredModel, only: list[Path] | None) -> bool:
        if only is None:
            return model.source in self.repositories or model.holds(self.paths)
        if model.source in self.repositories and self.repositories[model.source] in (None, *only):
            return True
        return not {path.resolve() for path in self.paths}.isdisjoint(path.resolve() for path in only)


def list_downloads(launched: Sequence[Claim], source: str | None = None) -> list[LocalDownload]:
    """All of them, or the one that `source` names."""
    needs, models = [_needs_of(claim) for claim in [*launched, *current_claims()]], stored_models()
    found = [(model, None) for model in models.values()] if source is None else _named(source, models)
    return [LocalDownload(m.source, m.sizes(), m.is_partial(), _users(needs, m, only)) for m, only in found]


def delete_download(launched: Sequence[Claim], source: str) -> int:
    """Gives the bytes that were freed."""
    with held_claims() as claims:
        for model, only in _named(source, stored_models()):
            if users := _users([_needs_of(claim) for claim in [*launched, *claims]], model, only):
                raise in_use(source, users)
            return model.delete(only)
    return 0


def in_use(source: str, users: Sequence[str]) -> VlplatError:
    return VlplatError(
        f"{source} is in use by {', '.join(users)}. Terminate that first, on whichever server runs it.",
        409,
        "download_in_use",
    )


def _named(source: str, models: dict[str, StoredModel]) -> list[tuple[StoredModel, list[Path] | None]]:
    """One or none, with the files that are meant where that is not all."""
    ref = HubRef(source)
    if (model := models.get(ref.repository)) is None:
        return []
    only = model.quantisation(ref.gguf_choice) if ref.gguf_choice else None
    return [] if only == [] else [(model, only)]


def _users(needs: Sequence[_Needs], model: StoredModel, only: list[Path] | None) -> list[str]:
    return sorted({own.name for own in needs if own.uses(model, only)})


def _needs_of(claim: Claim) -> _Needs:
    """A fine-tune names its base in its files, so the launch's own search runs, on what is here."""
    needs = _Needs(claim.name)

    async def look(ref: HubRef) -> Snapshot:
        needs.add(ref.source)
        # A branch that is named is otherwise asked of the hub.
        if (found := find_local(ref if ref.commit else replace(ref, revision=None))) is None:
            raise FileNotFoundError(ref.source)
        if ref.repository in needs.repositories:
            needs.repositories[ref.repository] = found.path
            # Its folder in the cache may be a link to another repository's.
            needs.paths.append(found.path if found.path.is_dir() else found.path.parent)
        return found

    with suppress(VlplatError, OSError):  # the launch would get no further here
        for ref in filter(None, [claim.source, *claim.part_commits, claim.lora, claim.processor]):
            needs.add(load_registry().resolve(ref).location)
        options = LaunchOptions.model_validate({"lora": claim.lora, "processor": claim.processor})
        asyncio.run(
            gather(HubRef(claim.source, claim.revision, claim.commit), options, look, claim.part_commits)
        )
    return needs
