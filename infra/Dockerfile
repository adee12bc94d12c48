# Build from the repository root:
#   docker build -f infra/Dockerfile -t kinoray:cuda .
#   docker build -f infra/Dockerfile -t kinoray:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# PyPI's torch bundles the CUDA libraries, so the host needs only the NVIDIA driver and container toolkit.
FROM python:3.14-slim-trixie

# `ray up` copies files with rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rsync \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --gid users ray

ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
COPY . /opt/kinoray
RUN pip install --no-cache-dir '/opt/kinoray[server]'

USER 1000
WORKDIR /home/ray
# Without this file, Ray queries the cloud metadata services to detect the cloud provider.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    RAY_worker_niceness=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
CMD ["kinoray", "--help"]
