# Looks like python:3.11-bookworm, as far as Dockerfile.worker needs.
FROM python:3.11-slim-bookworm
RUN apt-get update -q && apt-get install -qy --no-install-recommends g++ && apt-get clean
