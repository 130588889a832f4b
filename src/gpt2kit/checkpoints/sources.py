"""From what a user calls a model to the place where its files are: this computer, or the Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpt2kit.config import SIZES
from gpt2kit.errors import ArgumentError, CheckpointError

Source = str | os.PathLike[str]

_OPENAI = "openai-community/gpt2"
REPOSITORIES = {
    **dict.fromkeys(("124m", "gpt2", "gpt2-small"), _OPENAI),
    **dict.fromkeys(("355m", "gpt2-medium"), f"{_OPENAI}-medium"),
    **dict.fromkeys(("774m", "gpt2-large"), f"{_OPENAI}-large"),
    **dict.fromkeys(("1558m", "gpt2-xl"), f"{_OPENAI}-xl"),
    "distilgpt2": "distilbert/distilgpt2",
}
# All that is needed of those repositories. No request is spent on asking for any other file.
_STANDARD_FILES = ("config.json", "vocab.json", "merges.txt", "model.safetensors", "pytorch_model.bin")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".pkl", ".index")
_NOT_WEIGHTS = ("meta.pkl", "training_args.bin")  # nanoGPT's vocabulary, and a Trainer's settings
_LONGEST_PATH_SHOWN = 300  # anything longer that is not a file is most likely a prompt
_SUBFOLDER = r"\w[\w.-]*(?:/\w[\w.-]*)*"
# owner/name@revision/subfolder, as huggingface_hub's file system spells it
_HUB_ID = re.compile(
    r"(?P<name>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?:@(?P<revision>refs/\w+/\w+|\w[\w.-]{0,95}))?"
    rf"(?:/(?P<subfolder>{_SUBFOLDER}))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# These models had no owner at first. transformers still takes the short names, and caches under them.
_FORMER_NAME = re.compile(r"(?:openai-community|distilbert)/((?:distil)?gpt2(?:-\w+)?)")


@dataclass(frozen=True)
class LocalFolder:
    """A model's files on this computer. It has the methods of a `HubRepository`, and never fetches."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    find_local = find


@dataclass(frozen=True)
class HubRepository:
    """A model's files on the Hub. `revision` is a branch, tag or commit.

    Files are fetched one by one into huggingface_hub's cache. This class looks in that cache by itself,
    because importing the library's own look-up would make a short command a tenth slower.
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

    def find_local(self, *names: str) -> Path | None:
        """The first of these files that is cached. Makes no request."""
        repositories = [self]
        if former := _FORMER_NAME.fullmatch(self.name):
            repositories.append(HubRepository(former[1], self.revision, self.subfolder))
        paths = (repository._cached("snapshots", name) for name in names for repository in repositories)
        return next(filter(None, paths), None)

    def find(self, *names: str) -> Path | None:
        """The first of these files that the repository has. One that is cached is preferred to a download."""
        return self.find_local(*names) or next(filter(None, map(self._download, names)), None)

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def _cached(self, part: str, name: str) -> Path | None:
        path = self._cache / part / (self.commit or "none") / self.subfolder / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        """None if the repository has no such file. The cache remembers that too."""
        if self._cached(".no_exist", name) or (is_standard_size(self) and name not in _STANDARD_FILES):
            return None
        from huggingface_hub import errors, hf_hub_download

        name = f"{self.subfolder}/{name}" if self.subfolder else name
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


Folder = LocalFolder | HubRepository


def is_standard_size(folder: Folder) -> bool:
    """Whether this is the repository of a size, such as 124M. All have GPT-2's own tokenizer."""
    return isinstance(folder, HubRepository) and str(folder) in REPOSITORIES.values()


def with_parent(folder: Folder) -> list[Folder]:
    """The folder, and the one above a Trainer's checkpoint or a subfolder, which may hold its tokenizer."""
    if isinstance(folder, HubRepository):
        return [folder, HubRepository(folder.name, folder.revision)] if folder.subfolder else [folder]
    is_checkpoint = folder.path.name.startswith("checkpoint-") or folder.find("trainer_state.json")
    return [folder, LocalFolder(folder.path.parent)] if is_checkpoint else [folder]


def weights_files(folder: Path) -> list[Path]:
    """The files in a folder whose names suggest weights."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in WEIGHTS_SUFFIXES
        and path.name not in _NOT_WEIGHTS
        and not path.name.startswith("._")  # macOS's companions
    )


def resolve(
    source: Source, revision: str | None = None, subfolder: str | None = None
) -> HubRepository | Path:
    """Where a size, Hub id, folder or file is. Makes no request.

    Returns:
        A repository, or a path that exists or is the prefix of a TensorFlow checkpoint.
    """
    place = _locate(source)
    for name, value in (("revision", revision), ("subfolder", subfolder)):
        if value and not (isinstance(value, str) and re.fullmatch(_SUBFOLDER, value)):
            raise ArgumentError(f"{name} must be a name such as 'v1' or 'runs/v1', not {value!r}")
    if isinstance(place, HubRepository):
        if revision and place.revision not in (None, revision):
            raise ArgumentError(f"{source} already names a revision: leave revision out")
        inside = "/".join(filter(None, (place.subfolder, subfolder)))
        return HubRepository(place.name, revision or place.revision, inside)
    if revision:
        raise ArgumentError(
            f"{source} is on this computer, and only the Hub has revisions: leave revision out"
        )
    return _locate(place / subfolder) if subfolder else place


def _locate(source: Source) -> HubRepository | Path:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"a model is a size, Hub id, folder or file, not {type(source).__name__}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    if isinstance(source, str) and (repository := REPOSITORIES.get(text.strip().lower())):
        # The book keeps its downloads in a folder called gpt2, which is not itself a model.
        return path if path.is_dir() and weights_files(path) else HubRepository(repository)
    if text and (os.path.exists(path) or os.path.exists(f"{path}.index")):  # noqa: PTH110 (never raises)
        return path
    if isinstance(source, str) and (parts := _HUB_ID.fullmatch(text)):
        hub = HubRepository(parts["name"], parts["revision"], parts["subfolder"] or "")
        looks_like_a_path = Path(text.partition("/")[0]).is_dir() or path.suffix.lower() in WEIGHTS_SUFFIXES
        if hub.commit or not looks_like_a_path:
            return hub
    if "\n" in text.strip() or len(text) > _LONGEST_PATH_SHOWN:
        raise ArgumentError(
            f"there is no file or folder {text[:40]!r}... ({len(text):,} characters), which looks like "
            "a text: a model is a size, Hub id, folder or file"
        )
    if isinstance(source, str) and re.fullmatch(r"[\w -]*|[\d.]+\w", text):
        raise ArgumentError(
            f"unknown model {text!r}: give a size ({', '.join(SIZES)}, distilgpt2), "
            "a Hub id such as openai-community/gpt2, a folder or a file"
        )
    raise CheckpointError(f"there is no file or folder {text}: check the path")
