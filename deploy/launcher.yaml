# Virtual machines on AWS, through Ray's cluster launcher. Fill in the image, FILE_SYSTEM, and a SECURITY_GROUP that
# admits its own members and your SSH alone. The group that Ray would make opens SSH to everyone.
#   export RAY_AUTH_MODE=token && ray get-auth-token --generate
#   ray up deploy/launcher.yaml && ray dashboard deploy/launcher.yaml   # forwards the dashboard over SSH
cluster_name: rlsys
max_workers: 12
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
auth: {ssh_user: ubuntu}
docker:
  image: rlsys:cuda
  container_name: rlsys
  # The launcher sizes /dev/shm for the object store.
  run_options: [--volume=/shared:/shared, --env=HF_HOME=/shared/huggingface, --ulimit=nofile=65536:65536]
file_mounts: {~/.ray/auth_token: ~/.ray/auth_token}
initialization_commands:
  - sudo mkdir -p /shared
  - mountpoint -q /shared || sudo mount -t nfs4 FILE_SYSTEM.efs.us-west-2.amazonaws.com:/ /shared
  - sudo chown 1000 /shared
setup_commands: []
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &machine
      InstanceType: m6i.xlarge
      SecurityGroupIds: [SECURITY_GROUP]
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  cpu:
    max_workers: 8
    resources: {cpu_node: 100}
    node_config: {<<: *machine, InstanceType: r6i.4xlarge}
  gpu:
    max_workers: 4
    resources: {}
    node_config: {<<: *machine, InstanceType: p5.48xlarge}
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
