# An autoscaling cluster on AWS, for `ray up`. Replace every YOUR_… placeholder; see docs/clusters.md.
cluster_name: kinoray
auth_mode: token # `ray up` copies the token from `ray get-auth-token --generate` to every node.
max_workers: 24
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/kinoray:cuda
  container_name: kinoray
  run_options:
    - --shm-size=16gb
    - --ulimit nofile=65536:65536
    - --env AWS_DEFAULT_REGION=us-west-2
  head_run_options:
    - --env MLFLOW_TRACKING_URI=http://YOUR_MLFLOW_SERVER:5000
    # Keep this consistent with the resources and max_workers of the node types below.
    - >-
      --env KINORAY_WORKER_NODES='[{"CPU": 32, "most": 8}, {"CPU": 48, "GPU": 4, "most": 16}]'

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The head node runs job drivers and no tasks.
    node_config: &node-config
      InstanceType: m6i.2xlarge
      SubnetIds: [YOUR_PRIVATE_SUBNET]
      # Without an explicit security group, Ray creates one that allows SSH from any address.
      SecurityGroupIds: [YOUR_SECURITY_GROUP]
      IamInstanceProfile: {Name: YOUR_INSTANCE_PROFILE}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}]
  decoding:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 32}
    node_config:
      <<: *node-config
      InstanceType: c6i.8xlarge
  training:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *node-config
      InstanceType: g6.12xlarge

# The image includes all dependencies, and a new container has no Ray processes that `ray stop` would have to stop.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray start --head --port=6379 --object-store-memory=8000000000 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=8000000000
