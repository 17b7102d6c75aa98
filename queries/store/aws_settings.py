"""AWS's settings, from the variables and the files that its own tools read.

Arrow's client finds credentials by itself, but takes nothing else from a profile.
"""

import configparser
import os
from collections.abc import Mapping

from .errors import StoreError

_Section = Mapping[str, str]


def _sections(path: str) -> dict[str, _Section]:
    """Read one of AWS's files. An error quotes no line, since a line may hold a key."""
    if not os.path.isfile(path):
        return {}
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            parser.read_file(file)
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None
    except configparser.MissingSectionHeaderError as error:
        raise StoreError(f"{path}, line {error.lineno}: a [section] must come first") from None
    except configparser.ParsingError as error:
        line, _ = error.errors[0]
        raise StoreError(f"{path}, line {line}: expected [section] or name = value") from None
    # `[profile "my team"]` is the same as `[profile my team]`.
    return {" ".join(name.replace('"', " ").split()): parser[name] for name in parser.sections()}


def _nested(text: str) -> _Section:
    """Read the indented lines below a name such as `s3 =`."""
    lines = (line.partition("=") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _path(variable: str, usual: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or usual)


class AwsSettings:
    """The settings of the profile in use. Raises StoreError if they cannot be read."""

    def __init__(self) -> None:
        self._path = _path("AWS_CONFIG_FILE", "~/.aws/config")
        self._config = _sections(self._path)
        credentials = _sections(_path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        name = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default"
        sections = [
            self._config.get("default") if name == "default" else None,
            self._config.get(f"profile {name}"),
            credentials.get(name),
        ]
        found = [section for section in sections if section is not None]
        # With a mistyped name, the requests that are meant for another service would go to AWS.
        if not found and name != "default":
            raise StoreError(f"there is no AWS profile {name}: {self._path} lacks [profile {name}]")
        self._profile = {key: value for section in found for key, value in section.items()}

    def get(self, key: str) -> str | None:
        """Return a setting such as `ca_bundle`. The variable AWS_CA_BUNDLE overrides it."""
        return os.environ.get(f"AWS_{key.upper()}") or self._profile.get(key) or None

    @property
    def region(self) -> str | None:
        stated = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return stated or self._profile.get("region") or None

    @property
    def endpoint(self) -> str | None:
        """The address of the service, or None for AWS itself."""
        if (self.get("ignore_configured_endpoint_urls") or "").lower() == "true":
            return None
        return (
            os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
            or self._endpoint_in_services()
            or self._profile.get("endpoint_url")
            or None
        )

    def _endpoint_in_services(self) -> str | None:
        name = self._profile.get("services")
        if not name:
            return None
        services = self._config.get(f"services {name}")
        if services is None:
            raise StoreError(f"{self._path} lacks [services {name}], which its profile names")
        return _nested(services.get("s3", "")).get("endpoint_url")
