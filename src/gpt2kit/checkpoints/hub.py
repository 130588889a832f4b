"""A model on the Hugging Face Hub, fetched file by file into huggingface_hub's cache."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpt2kit.errors import CheckpointError


@dataclass(frozen=True)
class HubRepository:
    """Looks in the cache itself, because importing the library's own look-up takes a tenth of a second."""

    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    @property
    def commit(self) -> str | None:
        """The revision in the cache. Later files come from the same one."""
        reference = self._cache / "refs" / "main"
        commit = reference.read_text().strip() if reference.is_file() else ""
        return commit if re.fullmatch(r"[0-9a-f]{40}", commit) else None

    def at_hand(self, name: str) -> Path | None:
        path = self._cache / "snapshots" / (self.commit or "none") / name
        return path if path.is_file() else None

    def find(self, name: str) -> Path | None:
        if path := self.at_hand(name):
            return path
        if (self._cache / ".no_exist" / (self.commit or "none") / name).exists():
            return None
        return self._download(name)

    def _is_reachable(self, name: str) -> bool:
        """Asked first, because with no network the library's download retries for half a minute."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, name, revision=self.commit)
        try:
            get_hf_file_metadata(url)
        except Exception as error:  # each of the library's transports has its own types
            return isinstance(error, errors.HfHubHTTPError)
        return True

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            if not (self._is_reachable(name) or self._is_reachable(name)):  # a connection may drop once
                raise errors.LocalEntryNotFoundError(name)
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except errors.LocalEntryNotFoundError as error:
            if (refusal := getattr(error.__cause__, "response", None)) is not None:
                raise CheckpointError(
                    f"the Hugging Face Hub answers {refusal.status_code} for {name} of {self.name}: "
                    "check the name, try later, or give a local folder"
                ) from None
            raise CheckpointError(
                f"{self.name} is not cached and the Hugging Face Hub cannot be reached: "
                "connect to the internet, or give a local folder"
            ) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise CheckpointError(
                f"{self.name} is neither a local path nor a model that the Hugging Face Hub will give you: "
                "check the name, or set HF_TOKEN if it is private"
            ) from None
        except Exception as error:  # each of the library's transports has its own types
            cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            raise CheckpointError(
                f"the download of {name} of {self.name} failed ({cause}): try again"
            ) from None
