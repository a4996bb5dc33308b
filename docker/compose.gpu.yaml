# Gives the clients NVIDIA GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up
# The host needs the NVIDIA Container Toolkit. The server keeps the CPU image.
x-gpu: &gpu
  image: localhost/umbel:cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  client-0:
    <<: *gpu
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${UMBEL_BASE_IMAGE:-python:3.11-slim}
        TORCH: ${UMBEL_CUDA:-cu130}
      additional_contexts:
        wheels: ${UMBEL_CUDA_WHEELS:-./wheels}
  client-1: *gpu
  client-2: *gpu
  client-3: *gpu
