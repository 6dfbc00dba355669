# From the project's root: docker build -f packaging/Dockerfile -t strew .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked && strip target/release/strew

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/strew /usr/bin/strew
EXPOSE 7440/udp 7441/udp
ENTRYPOINT ["strew"]
CMD ["--help"]
