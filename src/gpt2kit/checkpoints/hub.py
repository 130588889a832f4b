"""A model on the Hugging Face Hub, fetched file by file into huggingface_hub's cache."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpt2kit.errors import CheckpointError

_COMMIT = re.compile(r"[0-9a-f]{40}")
# These models had no owner at first. transformers still takes the short names, and caches under them.
_FORMER_NAME = re.compile(r"(?:openai-community|distilbert)/((?:distil)?gpt2(?:-\w+)?)")


@dataclass(frozen=True)
class HubRepository:
    """A Folder on the Hub. `revision` is a branch, tag or commit.

    It looks in the cache itself: importing the library's look-up would add a tenth to a short command.
    """

    name: str
    revision: str | None = None
    subfolder: str = ""

    def __str__(self) -> str:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        return f"{name}/{self.subfolder}" if self.subfolder else name

    @property
    def commit(self) -> str | None:
        """The commit that the cache has for the revision. Later files come from the same one."""
        if _COMMIT.fullmatch(self.revision or ""):
            return self.revision
        reference = self._cache / "refs" / (self.revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else ""
        return commit if _COMMIT.fullmatch(commit) else None

    def at_hand(self, name: str) -> Path | None:
        """The file of that name, if it is cached."""
        if path := self._cached("snapshots", name):
            return path
        if former := _FORMER_NAME.fullmatch(self.name):
            return HubRepository(former[1], self.revision, self.subfolder).at_hand(name)
        return None

    def find(self, name: str) -> Path | None:
        """The file of that name, downloaded if need be. None if the repository has no such file."""
        if path := self.at_hand(name):
            return path
        if self._cached(".no_exist", name):
            return None
        return self._download(f"{self.subfolder}/{name}" if self.subfolder else name)

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def _cached(self, part: str, name: str) -> Path | None:
        path = self._cache / part / (self.commit or "none") / self.subfolder / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        revision = self.commit or self.revision
        try:
            self._check_reachable(name, revision)
            return Path(hf_hub_download(self.name, name, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            if (refusal := getattr(error.__cause__, "response", None)) is None:
                raise self._unreachable() from None
            problem = (
                f"the Hugging Face Hub answers {refusal.status_code} for {name} of {self}: "
                "check the name, try later, or give a local folder"
            )
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            problem = (
                f"{self.name} is gated: accept its terms on its page of the Hugging Face Hub, "
                "and set HF_TOKEN to a token of that account"
            )
        except errors.RevisionNotFoundError:
            problem = f"{self.name} has no branch, tag or commit {revision!r}: check the revision"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                f"{self} is neither a local path nor a model that the Hugging Face Hub will give you: "
                "check the name, or set HF_TOKEN if it is private"
            )
        except CheckpointError:
            raise
        except Exception as error:  # each of the library's transports has its own types
            cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            problem = f"the download of {name} of {self} failed ({cause}): try again"
        raise CheckpointError(problem)

    def _check_reachable(self, name: str, revision: str | None) -> None:
        """Asked first, because with no network the library's download retries for half a minute."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, name, revision=revision)
        for _ in range(2):  # a connection may drop once
            try:
                get_hf_file_metadata(url)
                return
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 407:  # which only a proxy answers
                    return
            except Exception:  # each of the library's transports has its own types
                continue
        raise self._unreachable()

    def _unreachable(self) -> CheckpointError:
        from urllib.parse import urlsplit
        from urllib.request import getproxies, proxy_bypass

        from huggingface_hub import constants

        hub = urlsplit(constants.ENDPOINT)
        if constants.HF_HUB_OFFLINE:
            cause = "offline mode is on: unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
        elif {hub.scheme, "all"} & getproxies().keys() and not proxy_bypass(hub.netloc):
            # The proxy's address is not shown, because it may hold a password.
            cause = f"the proxy does not let a request through to the Hub: check {hub.scheme.upper()}_PROXY"
        else:
            cause = "the Hugging Face Hub cannot be reached: connect to the internet"
        return CheckpointError(f"{self} is not cached and {cause}, or give a local folder")
