#!/usr/bin/env bash
# One server and four client processes train on the bundled digits. Arguments go to the server.
set -u
address="${UMBEL_DEMO_ADDRESS:-127.0.0.1:8080}"

clients=()
trap 'kill "${clients[@]}" 2>/dev/null' EXIT
for cid in 0 1 2 3; do
  fl-client --cid "$cid" --server "$address" --quiet &
  clients+=($!)
done

flower-server --address "$address" "$@" || exit
for client in "${clients[@]}"; do
  wait "$client" || exit
done
