# Ray, MLflow with a PostgreSQL backend, and S3 storage on one host. See docs/clusters.md.
name: kinoray

x-kinoray: &kinoray
  image: kinoray:cpu
  build:
    context: ..
    dockerfile: infra/Dockerfile
    args:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
  init: true
  restart: unless-stopped

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?set it to an access key ID for the S3 storage}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?set it to a secret access key for the S3 storage}

x-storage: &storage
  <<: *credentials
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-token: &token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to an authentication token for Ray}

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 12

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password for PostgreSQL}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]

  storage:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 API requires credentials, so the other components listen on the container's loopback interface.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -master.volumePreallocate=false -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0 -s3.iam=false
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: [storage:/data]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *kinoray
    restart: "no"
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket="kinoray")
    environment: *storage
    depends_on:
      storage: {condition: service_healthy}

  mlflow:
    <<: *kinoray
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1 --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow --artifacts-destination s3://kinoray/mlflow
    environment:
      <<: *storage
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a password for PostgreSQL}
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5000/health')"]

  ray-head:
    <<: *kinoray
    command: ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0 --object-store-memory=1500000000
    environment:
      <<: [*storage, *token]
      MLFLOW_TRACKING_URI: http://mlflow:5000
    shm_size: 2gb
    ports: ["127.0.0.1:8265:8265"]
    volumes: [weights:/home/ray/.cache]
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck: &ray-healthcheck
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:52365/api/healthz')"]

  # Workers have no storage credentials, because each job passes its credentials to its tasks.
  ray-worker:
    <<: *kinoray
    command: ray start --block --address=ray-head:6379 --object-store-memory=1500000000
    environment: *token
    shm_size: 2gb
    depends_on:
      ray-head: {condition: service_healthy}
    healthcheck: *ray-healthcheck

volumes:
  postgres:
  storage:
  weights:
