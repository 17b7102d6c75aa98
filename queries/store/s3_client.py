"""Opens Arrow's S3 client with the service, region, proxy and certificates that are set."""

import contextlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from .aws_settings import AwsSettings
from .errors import StoreError

#: With the waits between them, which double, these outlast about a minute without the service.
_ATTEMPTS = 9

_USUAL_REGION = "us-east-1"
_USUAL_PORTS = {"http": 80, "https": 443}

#: Arrow's error for a request to the wrong region ends with the right one.
_RIGHT_REGION = re.compile(r"the bucket is located in '([\w-]+)'")

#: How many calls of the client, in all threads, need each variable at this moment.
_variable_users: Counter[str] = Counter()
_variable_lock = threading.Lock()


def _default_variables(settings: AwsSettings) -> dict[str, str]:
    """Return our defaults for the choices that the client takes only from variables."""
    variables = {}
    if not os.environ.get("AWS_EC2_METADATA_DISABLED"):
        # The client would ask the cloud's metadata address, even off a cloud.
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
    if os.environ.get("AWS_PROFILE"):
        # Some releases of the client prefer this one, and would sign with another profile's keys.
        variables["AWS_DEFAULT_PROFILE"] = os.environ["AWS_PROFILE"]
    if settings.endpoint:
        # Google's storage, among others, refuses an upload that ends with a checksum.
        for key in ("request_checksum_calculation", "response_checksum_validation"):
            if not settings.get(key):
                variables[f"AWS_{key.upper()}"] = "when_required"
    return variables


def _restore(variable: str) -> None:
    if variable in os.environ:
        os.putenv(variable, os.environ[variable])
    else:
        os.unsetenv(variable)


@contextlib.contextmanager
def client_variables(settings: AwsSettings) -> Iterator[None]:
    """Set the client's variables while it is called. `os.environ` never has them.

    It is not enough to set them while the client opens: it reads them again to renew credentials.
    """
    variables = _default_variables(settings)
    with _variable_lock:
        for name, value in variables.items():
            if not _variable_users[name]:
                os.putenv(name, value)
            _variable_users[name] += 1
    try:
        yield
    finally:
        with _variable_lock:
            for name in variables:
                _variable_users[name] -= 1
                if not _variable_users[name]:
                    _restore(name)


def _attempts(settings: AwsSettings) -> int:
    attempts = settings.get("max_attempts") or str(_ATTEMPTS)
    if not (attempts.isdecimal() and 0 < int(attempts) < 10**6):
        raise StoreError(f"AWS_MAX_ATTEMPTS must be a whole number above 0, not {attempts!r}")
    return int(attempts)


def _certificates(settings: AwsSettings) -> str | None:
    stated = settings.get("ca_bundle")
    path = stated and os.path.expanduser(stated)
    if path and not os.path.isfile(path):
        raise StoreError(f"AWS_CA_BUNDLE or the profile's ca_bundle names no file: {path}")
    return path


def _with_scheme(address: str, usual: str) -> str:
    return address if "://" in address else f"{usual}://{address}"


def _proxy_options(address: str, variable: str) -> dict[str, object]:
    """Parse a proxy's address. The error does not quote it, since it may hold a password."""
    with contextlib.suppress(ValueError):
        proxy = urlsplit(_with_scheme(address, "http"))
        if proxy.scheme in _USUAL_PORTS and proxy.hostname:
            return {
                "scheme": proxy.scheme,
                "host": proxy.hostname,
                "port": proxy.port or _USUAL_PORTS[proxy.scheme],
                "username": unquote(proxy.username or ""),
                "password": unquote(proxy.password or ""),
            }
    raise StoreError(f"{variable} is not of the form http://HOST:PORT or https://HOST:PORT")


def _proxy_for(url: str) -> dict[str, object] | None:
    """Return the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY give an address."""
    import urllib.request

    service = urlsplit(url)
    address = urllib.request.getproxies().get(service.scheme)
    if not address or urllib.request.proxy_bypass(service.netloc):
        return None
    return _proxy_options(address, f"{service.scheme.upper()}_PROXY")


def client_options(settings: AwsSettings, bucket: str, region: str | None = None) -> dict[str, Any]:
    """Return the arguments of `S3FileSystem`. `region` overrides the one that is set."""
    from pyarrow import fs

    region = region or settings.region or _USUAL_REGION
    service = settings.endpoint or f"{bucket}.s3.{region}.amazonaws.com"
    return {
        "endpoint_override": settings.endpoint,
        "region": region,
        "proxy_options": _proxy_for(_with_scheme(service, "https")),
        "tls_ca_file_path": _certificates(settings),
        "connect_timeout": 10,
        "request_timeout": 60,
        "retry_strategy": fs.AwsStandardS3RetryStrategy(_attempts(settings)),
        # A small file then takes one request, and not the three of an upload in parts.
        "allow_delayed_open": True,
    }


def _other_region(client: Any, bucket: str) -> str | None:
    """Ask AWS for the bucket's region, and return it unless it is the client's.

    Arrow's own `resolve_s3_region` would use neither the proxy nor the certificates.
    """
    try:
        client.get_file_info(bucket)
    except OSError as error:
        if "NETWORK_CONNECTION" in str(error):
            raise
        # Any other refusal is left to the next request, whose answer will give its cause.
        found = _RIGHT_REGION.search(str(error))
        return found[1] if found else None
    return None


def open_client(settings: AwsSettings, bucket: str) -> Any:
    """Return a client for the bucket. It must be opened and called within `client_variables`."""
    from pyarrow import fs

    client = fs.S3FileSystem(**client_options(settings, bucket))
    region = None if settings.endpoint else _other_region(client, bucket)
    return fs.S3FileSystem(**client_options(settings, bucket, region)) if region else client
