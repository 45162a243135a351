# Both stages are of one Debian release, so that the binary finds the C library it was linked with.
FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && strip -o /trueup target/release/trueup

# The C library and the public CAs, with no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /trueup /usr/local/bin/trueup
# As a number, which is the only form that Kubernetes can check against runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/trueup"]
