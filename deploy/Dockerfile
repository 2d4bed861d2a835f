# From the repository's root: docker build -f deploy/Dockerfile -t lob-streamer:0.3.0 .
FROM python:3.11.14-slim-bookworm AS python
ENV PATH=/opt/venv/bin:$PATH

FROM python AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY . /source
# Torch's headers serve only to build extensions.
RUN python /source/deploy/install.py /opt/venv --extras dbn,exchange,msk,s3 \
    && rm -rf /opt/venv/lib/python3.11/site-packages/torch/include

FROM python
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data streamer \
    && install -d -o streamer -g streamer /data
USER 10001:10001
WORKDIR /data
# The code was compiled into /opt/venv. Another kind of processor compiles its own into this cache.
ENV XDG_CACHE_HOME=/tmp
ENV STREAMER_STORE=/data/store STREAMER_LISTEN=0.0.0.0:8470 STREAMER_URL=http://127.0.0.1:8470
VOLUME /data
EXPOSE 8470
HEALTHCHECK --start-period=3m \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(os.environ['STREAMER_URL'] + '/healthz')"]
ENTRYPOINT ["streamer"]
CMD ["run"]
