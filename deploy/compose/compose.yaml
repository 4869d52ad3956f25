# A supervisor and two workers, on CPUs. Add compose.gpus.yaml for GPUs, and compose.https.yaml to let other
# machines in. docs/deploy.md has the steps.
name: vlplat

x-part: &part
  image: vlplat:cpu
  pull_policy: never # the supervisor's `build` makes it
  restart: unless-stopped
  stop_grace_period: 75s # VLPLAT_DRAIN_TIMEOUT for the requests, again for the replicas, and a margin
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # it rotates, and every request has a line

x-worker: &worker
  <<: *part
  command: [worker, --join, "http://supervisor:9997", --host, 0.0.0.0, --ports, 9800-9863]
  environment:
    VLPLAT_TOKEN: &token "${VLPLAT_TOKEN:?put a random text of 16 characters or more in .env}"
    HF_TOKEN: "${HF_TOKEN:-}"
  depends_on:
    supervisor: {condition: service_healthy}
  shm_size: 1g # for NCCL
  healthcheck: {disable: true} # a worker has no HTTP. It watches its replicas, and the supervisor watches it.

services:
  supervisor:
    <<: *part
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: {TORCH: cpu}
    command: [supervisor, --host, 0.0.0.0, --actor-port, "9998"]
    environment:
      VLPLAT_TOKEN: *token
      VLPLAT_API_KEY: "${VLPLAT_API_KEY:?put a random text in .env, to be the admin key}"
    ports: ["127.0.0.1:9997:9997"]
    volumes: ["supervisor:/data"]

  # A worker's name comes from its hostname and its home, so it lasts when the container is made again.
  worker-1:
    <<: *worker
    hostname: worker-1
    volumes: ["worker-1:/data", "hub:/data/hub"]

  worker-2:
    <<: *worker
    hostname: worker-2
    volumes: ["worker-2:/data", "hub:/data/hub"]

volumes:
  supervisor: # state.db: back it up
  worker-1:
  worker-2:
  hub: # the downloads
