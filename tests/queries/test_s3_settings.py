"""A store on S3 follows the variables and the files that AWS's own tools read."""

import base64
import ctypes
import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from pyarrow import fs

from cudasan_batch.queries.store.aws_settings import AwsSettings
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.files import Bucket, store_directory
from cudasan_batch.queries.store.s3_client import client_options, client_variables
from standins.commands import command
from standins.s3 import BUCKET, HOST
from standins.s3_mock import mock_s3

URL = f"s3://{BUCKET}/prefix"
CONFIG = """\
\ufeff# As an editor on Windows saves it.
[default]
region = eu-west-1

[profile r2]   ; a comment
  region=auto
  endpoint_url = https://r2.invalid/a%20b # another

[profile "my minio"]
endpoint_url = https://every-service.invalid
services = local

[services local]
sts =
  endpoint_url = https://sts.invalid
s3 =
  endpoint_url = https://minio.invalid:9000

[profile ignoring]
endpoint_url = https://ignored.invalid
ignore_configured_endpoint_urls = true

[profile broken]
services = absent
""".replace("\n", "\r\n")


@pytest.fixture(autouse=True)
def aws(tmp_path, monkeypatch):
    """Clears this machine's settings. Returns a function that sets variables."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(CONFIG)
    (tmp_path / ".aws/credentials").write_text("[keys]\nendpoint_url = https://keys.invalid\n")
    set_variables(HOME=tmp_path, XDG_CACHE_HOME=tmp_path, AWS_EC2_METADATA_DISABLED="true")
    return set_variables


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mock_s3(tmp_path_factory.mktemp("mock")) as mock:
        yield mock


@pytest.fixture
def service(server, aws):
    server.reset()
    aws(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_MAX_ATTEMPTS=1)
    aws(AWS_CA_BUNDLE=server.certificate, AWS_ENDPOINT_URL=f"https://{server.address}")
    return server


@pytest.fixture
def no_client(monkeypatch):
    """Replaces Arrow's client, so that no request is made."""
    monkeypatch.setattr(fs, "S3FileSystem", MagicMock())
    return fs.S3FileSystem


@pytest.mark.parametrize(
    ("variables", "endpoint", "region"),
    [
        ({}, None, "eu-west-1"),
        ({"AWS_CONFIG_FILE": "absent"}, None, "us-east-1"),
        ({"AWS_PROFILE": "", "AWS_REGION": "", "AWS_ENDPOINT_URL": ""}, None, "eu-west-1"),
        ({"AWS_PROFILE": "r2"}, "https://r2.invalid/a%20b", "auto"),
        ({"AWS_PROFILE": "my minio"}, "https://minio.invalid:9000", "us-east-1"),
        ({"AWS_PROFILE": "keys"}, "https://keys.invalid", "us-east-1"),
        ({"AWS_PROFILE": "my minio", "AWS_ENDPOINT_URL": "all"}, "all", "us-east-1"),
        ({"AWS_ENDPOINT_URL": "all", "AWS_ENDPOINT_URL_S3": "s3"}, "s3", "eu-west-1"),
        ({"AWS_PROFILE": "ignoring", "AWS_ENDPOINT_URL": "all"}, None, "us-east-1"),
        ({"AWS_PROFILE": "r2", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "True"}, None, "auto"),
        ({"AWS_DEFAULT_REGION": "second"}, None, "second"),
        ({"AWS_DEFAULT_REGION": "second", "AWS_REGION": "first"}, None, "first"),
    ],
)
def test_the_endpoint_and_the_region_are_chosen_as_by_aws(aws, variables, endpoint, region):
    aws(**variables)
    options = client_options(AwsSettings(), BUCKET)
    assert (options["endpoint_override"], options["region"]) == (endpoint, region)


def test_buckets_of_one_name_on_two_services_have_their_own_local_directories(aws):
    on_aws = store_directory(URL)
    aws(AWS_PROFILE="r2")
    assert store_directory(URL) != on_aws


def proxy(host, port, scheme="http", username="", password=""):
    login = {"username": username, "password": password}
    return {"scheme": scheme, "host": host, "port": port, **login}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "http://proxy:3128/"}, proxy("proxy", 3128)),
        ({"HTTPS_PROXY": "upper:1", "https_proxy": "lower:2"}, proxy("lower", 2)),
        ({"HTTPS_PROXY": "https://me:p%40ss@proxy"}, proxy("proxy", 443, "https", "me", "p@ss")),
        ({"HTTP_PROXY": "plain:1"}, None),
        ({"HTTP_PROXY": "plain:1", "AWS_ENDPOINT_URL": "http://minio:9000"}, proxy("plain", 1)),
        ({"HTTPS_PROXY": "proxy", "AWS_ENDPOINT_URL": "minio:9000"}, proxy("proxy", 80)),
        ({"HTTPS_PROXY": "proxy", "AWS_ENDPOINT_URL": "minio:9000", "NO_PROXY": "a, minio"}, None),
        ({"HTTPS_PROXY": "proxy", "NO_PROXY": ".s3.eu-west-1.amazonaws.com"}, None),
        ({"HTTPS_PROXY": "proxy", "NO_PROXY": "*"}, None),
    ],
)
def test_the_proxy_is_that_of_the_services_scheme_and_host(aws, variables, expected):
    aws(**variables)
    assert client_options(AwsSettings(), BUCKET)["proxy_options"] == expected


@pytest.mark.parametrize(
    ("variables", "credentials", "cause"),
    [
        ({"AWS_PROFILE": "r3"}, "", "there is no AWS profile r3"),
        ({"AWS_PROFILE": "broken"}, "", "lacks [services absent]"),
        ({}, "aws_secret_access_key = hunter22", "credentials, line 1: a [section] must"),
        ({}, "[default]\naws_secret_access_key hunter22", "credentials, line 2: expected"),
        ({"AWS_CA_BUNDLE": "absent.pem"}, "", "names no file: absent.pem"),
        ({"AWS_MAX_ATTEMPTS": "many"}, "", "a whole number above 0"),
        ({"HTTPS_PROXY": "socks5://me:hunter22@proxy:1080"}, "", "HTTPS_PROXY is not of the form"),
        ({"HTTPS_PROXY": "me:hunter22"}, "", "HTTPS_PROXY is not of the form"),
    ],
)
def test_bad_settings_are_refused_before_any_request_and_show_no_secret(
    aws, no_client, tmp_path, variables, credentials, cause
):
    aws(**variables)
    (tmp_path / ".aws/credentials").write_text(credentials)
    _, errors = command(URL, "runs", code=2)
    assert cause in errors
    assert "hunter22" not in errors
    no_client.assert_not_called()


def seen_by_the_client(name):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(name.encode())


@pytest.mark.parametrize(("stated", "seen"), [(None, b"true"), ("", b"true"), ("false", b"false")])
def test_metadata_is_off_for_the_client_and_the_callers_variables_stay(
    aws, no_client, monkeypatch, stated, seen
):
    name = "AWS_EC2_METADATA_DISABLED"
    monkeypatch.delenv(name)
    if stated is not None:
        monkeypatch.setenv(name, stated)
    aws(AWS_PROFILE="r2")
    before, during = dict(os.environ), []

    def note(*arguments, **options):
        during.append((seen_by_the_client(name), os.environ == before))
        return MagicMock(open_output_stream=note)

    no_client.side_effect = note
    Bucket(URL).write("file", b"")
    assert during == [(seen, True)] * 2, "as the client opens, and as it is called"
    assert os.environ == before
    assert seen_by_the_client(name) == (None if stated is None else stated.encode())
    assert seen_by_the_client("AWS_REQUEST_CHECKSUM_CALCULATION") is None


def test_metadata_stays_off_until_the_last_of_overlapping_calls_ends(monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with client_variables(AwsSettings()):
        with client_variables(AwsSettings()):
            pass
        assert seen_by_the_client("AWS_EC2_METADATA_DISABLED") == b"true"
    assert seen_by_the_client("AWS_EC2_METADATA_DISABLED") is None


@pytest.mark.parametrize("size", [0, 100_000])
def test_a_small_file_is_one_request_with_no_checksum_that_another_service_would_refuse(
    service, size
):
    Bucket(URL).write("file", bytes(size))
    (request,) = service.requests
    assert (request.method, request.path) == ("PUT", f"/{BUCKET}/prefix/file")
    assert not request.has_checksum


def test_checksums_can_be_asked_for(service, aws):
    aws(AWS_REQUEST_CHECKSUM_CALCULATION="when_supported")
    Bucket(URL).write("file", b"data")
    assert service.requests[0].has_checksum


def test_a_private_certificate_is_trusted_only_with_its_bundle(service, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(WriteError, match=r"(?i)certificate"):
        Bucket(URL).write("file", b"data")
    assert service.requests == []


@pytest.mark.parametrize("region", ["eu-west-1", "ap-south-1"], ids=["the profile's", "another"])
def test_aws_is_reached_through_the_proxy_in_the_buckets_own_region(
    service, aws, monkeypatch, region
):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    aws(HTTPS_PROXY=f"http://me:p%40ss@{service.address}")
    service.region = region
    # No request is made unless the client is sure to send it to the mock.
    for each in ("eu-west-1", region):
        client = fs.S3FileSystem(**client_options(AwsSettings(), BUCKET, each))
        _, (options,) = client.__reduce__()
        assert options["proxy_options"]["host"] == HOST

    Bucket(URL).write("file", b"data")
    question, upload = service.requests
    assert (question.method, question.signed) == ("HEAD", ("key", "eu-west-1"))
    assert (upload.method, upload.signed) == ("PUT", ("key", region))
    assert upload.has_checksum
    tunnel = service.tunnels[-1]
    assert tunnel.path == f"{BUCKET}.s3.{region}.amazonaws.com:443"
    assert tunnel.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_the_keys_the_endpoint_and_the_certificates_come_from_one_profile(server, aws, tmp_path):
    """The client reads its files once in a process, so this needs a new one."""
    config = credentials = ""
    for name in ("one", "two"):
        config += f"[profile {name}]\nendpoint_url = https://{server.address}/{name}\n"
        config += f"region = {name}\nca_bundle = {server.certificate}\nmax_attempts = 1\n"
        credentials += f"[{name}]\naws_access_key_id = {name}\naws_secret_access_key = secret\n"
    (tmp_path / ".aws/config").write_text(config)
    (tmp_path / ".aws/credentials").write_text(credentials)
    aws(AWS_DEFAULT_PROFILE="one", AWS_PROFILE="two")
    assert HOST in AwsSettings().endpoint
    server.reset()
    write = f"from cudasan_batch.queries.store.files import *; Bucket({URL!r}).write('file', b'')"
    subprocess.run([sys.executable, "-c", write], check=True)
    (request,) = server.requests
    assert (request.path, request.signed) == (f"/two/{BUCKET}/prefix/file", ("two", "two"))
