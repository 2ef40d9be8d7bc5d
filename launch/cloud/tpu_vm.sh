#!/usr/bin/env bash
# A template: linted, but never run on a cloud. Trains on all workers of a TPU VM that exists. From the root of a clone:
#   launch/cloud/tpu_vm.sh NAME ZONE --data=gs://BUCKET/my_data --workdir=gs://BUCKET/runs/mine
# After a pre-emption, create the VM anew and repeat the command: the run goes on from the bucket.
set -euo pipefail
name=${1:?give the name of the TPU VM} zone=${2:?give its zone}
shift 2

source=$(mktemp --suffix=.tar)
trap 'rm "$source"' EXIT
git archive --output="$source" HEAD
gcloud compute tpus tpu-vm scp "$source" "$name:gsat-jax.tar" --zone="$zone" --worker=all

gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="
  set -e
  mkdir -p gsat-jax && cd gsat-jax && tar -xf ../gsat-jax.tar
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --allow-existing --python=3.14
  python3 -m uv pip install --quiet --python=.venv --editable '.[tpu]'
  exec .venv/bin/python -m launch.train --coordinator=auto $(printf '%q ' "$@")"
