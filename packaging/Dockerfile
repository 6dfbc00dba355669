# From the project's root: docker build -f packaging/Dockerfile -t strew .
# It needs BuildKit or buildah. With --platform linux/amd64,linux/arm64, both are compiled on this machine's own CPU.
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
WORKDIR /src
COPY . .
RUN binary=$(packaging/portable --only-binary "$TARGETARCH") && cp "$binary" /strew

FROM debian:bookworm-slim
# With curl and jq, the DaemonSet asks for its node's labels.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl jq && rm -rf /var/lib/apt/lists/*
COPY --from=build /strew /usr/bin/strew
EXPOSE 7440/udp 7441/udp
ENTRYPOINT ["strew"]
CMD ["--help"]
