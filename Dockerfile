FROM python:3.12-slim

# For example --build-arg EXTRAS=parquet,local
ARG EXTRAS=parquet

COPY pyproject.toml README.md LICENSE /src/
COPY shunter /src/shunter
RUN pip install --no-cache-dir "/src[${EXTRAS}]" \
    && useradd --create-home --uid 1000 shunter \
    && install --directory --owner shunter /work /home/shunter/.cache

USER shunter
WORKDIR /work
ENTRYPOINT ["shunter"]
CMD ["--help"]
