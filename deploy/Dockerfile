# From the repository's root: docker build -f deploy/Dockerfile -t cudasan-batch .
# The devel image holds nvcc. Build your tests on top of this, or mount them.
ARG CUDA=13.1.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04

# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends cmake git python3-venv tini wget \
    && rm -rf /var/lib/apt/lists/*

# The same as the cluster's, and as rayVersion in kuberay.yaml.
ARG RAY=2.61.0
# This wheel has compute-sanitizer 2026.4. The toolkit's own release is too old for coverage.
ARG SANITIZER=13.5.76
COPY . /opt/cudasan-batch/source
# The default extra adds the dashboard, through which KubeRay submits jobs.
RUN python3 -m venv /opt/cudasan-batch/venv \
    && /opt/cudasan-batch/venv/bin/pip install --no-cache-dir "/opt/cudasan-batch/source[sanitizer]" \
        "ray[default]==${RAY}" "nvidia-cuda-sanitizer-api==${SANITIZER}"
# The wheel's programs go before the toolkit's on PATH.
RUN ln -s /opt/cudasan-batch/venv/lib/python3*/site-packages/nvidia/cu13/bin/* /opt/cudasan-batch/venv/bin/

# The sweep watches memory itself. Ray would kill a worker, and all of its tests, for what they use.
ENV PATH=/opt/cudasan-batch/venv/bin:$PATH \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0
USER 1000
# The build fails here if the sanitizer that a sweep would find cannot record launches.
RUN compute-sanitizer --help | grep -q -e --dump-kernel-launches
WORKDIR /work
# Killed test processes need a parent that reaps them.
ENTRYPOINT ["tini", "--"]
CMD ["cudasan-batch", "submit"]
