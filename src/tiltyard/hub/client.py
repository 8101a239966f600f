"""The calls to `huggingface_hub`, and its failures in our words."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tiltyard.errors import TiltyardError
from tiltyard.hub.contents import outdated
from tiltyard.plugins import require_installed
from tiltyard.settings.section import printable
from tiltyard.version import __version__

_REPO_ID = re.compile(r"\w([\w.-]*\w)?/\w([\w.-]*\w)?", re.ASCII)
_TIMEOUT = 30.0  # seconds
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class HubError(TiltyardError):
    """The hub cannot be reached or refuses, or a repository holds no run."""


def name_of(repo_id: str) -> str:
    if not _REPO_ID.fullmatch(repo_id):
        raise HubError(
            f"--repo-id is {printable(repo_id)}, which is not USER/NAME. Write it as in "
            "ada/ppo-Pyramids, with letters, digits and - _ . only."
        )
    return repo_id.partition("/")[2]


class Repository:
    def __init__(self, repo_id: str) -> None:
        require_installed("huggingface_hub", "huggingface_hub", "Sharing a run")
        from huggingface_hub import HfApi, utils

        if not sys.stderr.isatty():
            utils.disable_progress_bars()
        self.id = repo_id
        self._api = HfApi(library_name="tiltyard", library_version=__version__)

    def require_token(self) -> None:
        from huggingface_hub import get_token

        with self._explaining("push to"):
            if not get_token():
                raise HubError(
                    f"You are not logged in to the hub. With a token that may write, {_LOG_IN}."
                )

    def listing(self, revision: str | None) -> tuple[str, list[str]]:
        """The commit that `revision` stands for now, and its files."""
        with self._explaining("pull"):
            info = self._api.model_info(self.id, revision=revision, timeout=_TIMEOUT)
            return info.sha, [file.rfilename for file in info.siblings or ()]

    def download(self, path: str, commit: str, folder: Path) -> Path:
        with self._explaining("pull"):
            return Path(self._api.hf_hub_download(self.id, path, revision=commit, local_dir=folder))

    def upload(
        self, files: Mapping[str, Path], message: str, private: bool
    ) -> tuple[str, list[str]]:
        """In one commit. Return the repository's address, and the files that it has lost."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with self._explaining("push to"):
            address = self._api.create_repo(self.id, private=private or None, exist_ok=True)
            info = self._api.model_info(self.id, timeout=_TIMEOUT)
            if private and not info.private:
                raise HubError(
                    f"{self.id} exists and is public, so nothing was pushed. Make it private in "
                    "its settings on the hub, or choose another --repo-id."
                )
            removed = outdated([file.rfilename for file in info.siblings or ()], files)
            operations = [
                *(CommitOperationDelete(path) for path in removed),
                *(CommitOperationAdd(path, source) for path, source in files.items()),
            ]
            self._api.create_commit(self.id, operations, commit_message=message)
        return str(address), removed

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except HubError:
            raise
        except Exception as error:  # the client, its HTTP library and Xet share no base class
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.RevisionNotFoundError):
                reason = "it has no such branch, tag or commit. Check --revision"
            elif action == "pull" and isinstance(error, errors.RepositoryNotFoundError):
                reason = (
                    "there is no such repository, or it is closed to you. Check --repo-id. For a "
                    f"private or gated one, {_LOG_IN}"
                )
            elif status in (401, 403):
                reason = (
                    "the hub refuses your token. Check the user's name in --repo-id, and that the "
                    f"token has the right to this. To use another, {_LOG_IN}"
                )
            else:
                reason = (
                    f"{' '.join(str(error).split()).rstrip('.') or type(error).__name__}. Check "
                    f"your connection to {self._api.endpoint} and your disk space, and try again"
                )
            raise HubError(f"Cannot {action} {self.id}: {reason}.") from error
