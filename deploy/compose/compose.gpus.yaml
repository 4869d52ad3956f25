# Each worker has GPUs of its own, since workers do not see each other's reservations. A replica can use only
# one worker's GPUs, so for `--tp 2` list two in `device_ids`.
services:
  supervisor:
    image: vlplat:cuda
    build:
      args: {TORCH: "${TORCH:-cuda}"}

  worker-1:
    image: vlplat:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-2:
    image: vlplat:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
