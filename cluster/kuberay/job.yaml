# A training job for the cluster in cluster.yaml. If it is applied again after a failure, the run resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kinoray-kinetics
spec:
  clusterSelector:
    ray.io/cluster: kinoray
  entrypoint: >-
    kinoray train tsm --preset kinetics400 --num-workers 8 --min-workers 4
    --data s3://YOUR_BUCKET/kinetics --out s3://YOUR_BUCKET/runs/kinetics
