# An autoscaling cluster for KubeRay. Replace every YOUR_… placeholder; see docs/clusters.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kinoray
spec:
  rayVersion: "2.61.0" # Must match the Ray version in the image.
  authOptions:
    mode: token # KubeRay generates the token and stores it in a Secret named after the cluster.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # The head node runs job drivers and no tasks.
      object-store-memory: "4000000000"
    template:
      spec:
        securityContext: &non-root
          runAsNonRoot: true
          runAsUser: 1000
        containers:
          - name: ray
            image: YOUR_REGISTRY/kinoray:cpu
            envFrom:
              - secretRef: {name: kinoray-services} # Holds MLFLOW_TRACKING_URI and the AWS_… storage variables.
            env:
              # Keep this consistent with the limits and maxReplicas of the worker groups below.
              - name: KINORAY_WORKER_NODES
                value: '[{"CPU": 30, "most": 8}, {"CPU": 44, "GPU": 4, "most": 16}]'
            resources:
              limits: {cpu: "4", memory: 24Gi}
            volumeMounts: &shared-memory-mount
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &shared-memory
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
  workerGroupSpecs:
    - groupName: decoding
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: &worker
        object-store-memory: "4000000000"
      template:
        spec:
          securityContext: *non-root
          containers:
            - name: ray
              image: YOUR_REGISTRY/kinoray:cpu
              resources:
                limits: {cpu: "30", memory: 48Gi}
              volumeMounts: *shared-memory-mount
          volumes: *shared-memory
    - groupName: training
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: *worker
      template:
        spec:
          securityContext: *non-root
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: YOUR_REGISTRY/kinoray:cuda
              resources:
                limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
              volumeMounts: *shared-memory-mount
          volumes: *shared-memory
