# From the checkout:
#   docker build -f deploy/Dockerfile -t ferrule .
#   docker run -p 8000:8000 -v ./site:/srv/ferrule:ro -v ferrule-state:/var/lib/ferrule -e FERRULE_TOKEN ferrule
FROM python:3.12-slim AS build
ARG EXTRAS=metrics,postgres,tasks
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN python -m venv /opt/ferrule && /opt/ferrule/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim
# tini reaps the children of servers and commands, and passes on SIGTERM and SIGHUP.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/ferrule ferrule
COPY --from=build /opt/ferrule /opt/ferrule
ENV PATH=/opt/ferrule/bin:$PATH
USER 10001
VOLUME /var/lib/ferrule
WORKDIR /srv/ferrule
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["tini", "--", "ferrule"]
CMD ["serve", "ferrule.toml", "--http", "0.0.0.0:8000"]
