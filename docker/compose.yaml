# A server and four clients train over mutual TLS. See docs/containers.md.
name: umbel

x-umbel: &umbel
  image: localhost/umbel:cpu
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-health: &health
  test: [CMD, umbel, health, "server:8080", --certs, /certs]
  interval: 15s
  timeout: 20s
  start_period: 60s

x-member: &member
  <<: *umbel
  # Limited, as bad input fails in the same way each time.
  restart: on-failure:5
  stop_grace_period: 30s
  healthcheck: *health
  # Clients wait for the server themselves, so they need not depend on it.
  depends_on:
    certs: {condition: service_completed_successfully}

services:
  # Hands the folders to the image's user, and exits. Nothing else runs as root.
  # The run folder takes the group of its parent, so that the host's user can delete it.
  folders:
    <<: *umbel
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${UMBEL_BASE_IMAGE:-python:3.11-slim}
      additional_contexts:
        wheels: ${UMBEL_WHEELS:-./wheels}
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID]
    network_mode: none
    command:
      - sh
      - -ec
      - |
        chown umbel:umbel /certs/*
        install -d -o umbel -g "$$(stat -c %g /runs)" -m 2775 "/runs/${UMBEL_RUN:-demo}"
    volumes:
      - ca:/certs/ca
      - server-certs:/certs/server
      - client-0-certs:/certs/client-0
      - client-1-certs:/certs/client-1
      - client-2-certs:/certs/client-2
      - client-3-certs:/certs/client-3
      - ${UMBEL_RUNS:-./runs}:/runs:z

  # Makes the certificates that are missing, and exits.
  certs:
    <<: *umbel
    network_mode: none
    depends_on:
      folders: {condition: service_completed_successfully}
    command: umbel certs /certs --server server --clients 4
    volumes:
      - ca:/certs/ca
      - server-certs:/certs/server
      - client-0-certs:/certs/client-0
      - client-1-certs:/certs/client-1
      - client-2-certs:/certs/client-2
      - client-3-certs:/certs/client-3

  server:
    <<: *member
    command:
      - sh
      - -ec
      - |
        umask 002
        exec flower-server /experiment.toml --address 0.0.0.0:8080 --certs /certs \
          --out "/runs/${UMBEL_RUN:-demo}" --resume
    volumes:
      - server-certs:/certs:ro
      - ${UMBEL_EXPERIMENT:-./demo.toml}:/experiment.toml:ro,z
      - ${UMBEL_RUNS:-./runs}:/runs:z

  client-0:
    <<: *member
    command: fl-client --cid 0 --server server:8080 --certs /certs --state /state --wait 120 --quiet
    volumes:
      - client-0-certs:/certs:ro
      - client-0-state:/state

  client-1:
    <<: *member
    command: fl-client --cid 1 --server server:8080 --certs /certs --state /state --wait 120 --quiet
    volumes:
      - client-1-certs:/certs:ro
      - client-1-state:/state

  client-2:
    <<: *member
    command: fl-client --cid 2 --server server:8080 --certs /certs --state /state --wait 120 --quiet
    volumes:
      - client-2-certs:/certs:ro
      - client-2-state:/state

  client-3:
    <<: *member
    command: fl-client --cid 3 --server server:8080 --certs /certs --state /state --wait 120 --quiet
    volumes:
      - client-3-certs:/certs:ro
      - client-3-state:/state

volumes:
  ca:
  server-certs:
  client-0-certs:
  client-0-state:
  client-1-certs:
  client-1-state:
  client-2-certs:
  client-2-state:
  client-3-certs:
  client-3-state:
