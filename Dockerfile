FROM rust:1.100-bookworm AS binary
# `dev` builds faster; the end-to-end tests use it.
ARG PROFILE=release
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
# `touch` forces a rebuild. Otherwise cargo could reuse a cached build of other sources with later timestamps.
RUN --mount=type=cache,id=statestore-target,target=/src/target \
    touch src/lib.rs src/main.rs proto/* \
    && cargo build --locked --profile "$PROFILE" \
    && cp "target/$(echo "$PROFILE" | sed 's/^dev$/debug/')/statestore" /statestore

FROM maven:3.10-eclipse-temurin-25 AS hook
WORKDIR /src
COPY hook/pom.xml .
COPY hook/src src
RUN mvn --quiet --batch-mode -Dmaven.test.skip=true package

FROM rust:1.100-bookworm AS jemalloc
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends libjemalloc-dev \
    -o "Dpkg::Options::=--path-include=/usr/share/doc/*"
COPY jemalloc /src
RUN /src/link /libjemalloc.so.2

FROM debian:bookworm-slim
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
# The node agent copies /usr/lib/statestore to each node, for the workers to load.
COPY --from=jemalloc /libjemalloc.so.2 /usr/lib/statestore/
COPY --from=jemalloc /usr/share/doc/libjemalloc2/copyright /usr/share/doc/libjemalloc2/
COPY --from=hook /src/target/statestore-hook.jar /usr/lib/statestore/
COPY --from=binary /statestore /usr/local/bin/
# The HDFS client needs a user name, and the pod's numeric user id has none. A Secret can override this one.
ENV HADOOP_USER_NAME=statestore
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/statestore"]
