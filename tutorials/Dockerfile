# Unbuilt: this file has not been built or run yet. From the root of the clone:
#   docker build --file tutorials/Dockerfile --tag tutelage .
#   docker run --gpus all --volume "$PWD/runs:/tutelage/runs" tutelage python tutorials/1_grpo.py
# torch brings its own CUDA libraries, so the host needs only the driver.
FROM python:3.11.7-bookworm

RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
WORKDIR /tutelage
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
COPY tutorials/*.py tutorials/
RUN pip install --no-cache-dir --constraint constraints.txt '.[datasets,math,quantize]' matplotlib
