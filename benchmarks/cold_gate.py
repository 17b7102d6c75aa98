"""What a pull request's gate fetches on a fresh runner, from a generated year on S3.

The server is SeaweedFS on loopback. The bytes are all that it sends, headers included.
"""

import argparse
import shutil
from pathlib import Path

from common import measure, scratch_bench
from generated_history import generated

from standins.bench import OVERRUN
from standins.s3 import BUCKET, s3_server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stores", type=Path, help="keep the generated store here, or reuse it")
options = parser.parse_args()
with scratch_bench(standins=True) as bench:
    year = generated(options.stores or bench.path)
    (bench.path / "s3").mkdir()
    bench.gtest({"A.T": OVERRUN})
    with s3_server(bench.path / "s3") as relay:
        cache = bench.path / "cache"
        bench.env |= relay.env()
        bench.env |= {"CUDASAN_STORE": f"s3://{BUCKET}/year", "XDG_CACHE_HOME": str(cache)}
        measure(bench, "upload", year)
        size = sum(path.stat().st_size for path in year.glob("runs/*/*.*"))
        print(f"The store holds {size / 1e6:.0f} MB.")
        shutil.rmtree(cache)
        for name in ("cold", "warm"):
            before = relay.fetched
            flags = ["--branch=topic", f"--commit={name}", "--fail-on=new"]
            cost = measure(bench, "submit", "suite", *flags, code=1)
            print(f"{name} gate: {(relay.fetched - before) / 1e6:5.1f} MB fetched, {cost}")
