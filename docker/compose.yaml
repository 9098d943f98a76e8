# See docs/docker.md. DATA and WORK are directories of the host, and must exist.
name: robust-uda

x-common: &common
  image: robust-uda
  pull_policy: never
  build: {context: .., dockerfile: docker/Dockerfile, args: {REPRODUCE_COMMIT: "${REPRODUCE_COMMIT:-}"}}
  user: ${RUN_AS:?set RUN_AS to $$(id -u):$$(id -g)}
  init: true

services:
  reproduce:
    <<: *common
    command: [table, "1", --profile, demo]
    shm_size: 2gb  # for NCCL, when a run spans several GPUs
    volumes:
      - {type: bind, source: "${DATA:?set DATA to a directory of raw data, which may be empty}", target: /data, read_only: true}
      - {type: bind, source: "${WORK:-../work}", target: /app/work}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  tensorboard:
    <<: *common
    entrypoint: [tensorboard, --logdir, /app/work/tensorboard, --host, 0.0.0.0, --port, "6006"]
    ports:
      - 127.0.0.1:6006:6006  # TensorBoard has no login, so only the host itself may reach it.
    volumes:
      - {type: bind, source: "${WORK:-../work}", target: /app/work, read_only: true}
