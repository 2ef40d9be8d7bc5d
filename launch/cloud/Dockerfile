# A template: linted, but never built or run on a cloud. From the root of a clone:
#   docker build --file launch/cloud/Dockerfile --tag gsat-jax .
#   docker run --gpus all --volume "$PWD:/job" gsat-jax launch.train --data=/job/my_data --workdir=/job/runs/mine
# JAX's wheels include CUDA 13, so the host needs only an NVIDIA driver that supports it.
FROM python:3.14-slim

WORKDIR /src
COPY requirements.txt ./
RUN pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY gsat_jax gsat_jax
COPY data_pipeline data_pipeline
COPY launch launch
RUN pip install --no-cache-dir --no-deps .

# No shell stands in between, so SIGTERM reaches the trainer, which saves before it exits.
ENTRYPOINT ["python", "-m"]
CMD ["launch.train", "--help"]
