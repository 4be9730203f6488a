# export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32) GRAFANA_PASSWORD=...
# docker compose -f docker/compose.yaml up --build --scale worker=2
# rlsys submit quickstart --address http://127.0.0.1:8265 run.dir=/shared/runs/quickstart
name: rlsys

x-ray: &ray
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  init: true
  shm_size: 5gb  # over the object store's 4 GB
  secrets: [ray_token]
  volumes: [shared:/shared]
  environment: {RAY_AUTH_TOKEN_PATH: /run/secrets/ray_token, HF_HOME: /shared/huggingface}

services:
  head:
    <<: *ray
    command: ray start --block --head --num-cpus=0 --dashboard-host=0.0.0.0 --object-store-memory=4000000000
    ports: ["127.0.0.1:8265:8265"]
    healthcheck: {test: [CMD, ray, health-check], interval: 10s, timeout: 20s, retries: 12}
  worker:
    <<: *ray
    command: ray start --block --address=head:6379 --object-store-memory=4000000000
    depends_on: {head: {condition: service_healthy}}
    restart: on-failure
  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [ray_token]
    volumes: [./prometheus.yaml:/etc/prometheus/prometheus.yml:ro]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-source.yaml:/etc/grafana/provisioning/datasources/rlsys.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/rlsys.yaml:ro
      - ../deploy/grafana:/etc/grafana/dashboards:ro

secrets:
  ray_token: {environment: RAY_AUTH_TOKEN}
volumes:
  shared:
