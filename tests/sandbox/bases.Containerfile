# Local replacements for the public base images, because the sandbox cannot reach a registry.

# Java 17 is the newest that every supported engine version runs on.
# jemalloc is not installed, so that the tests verify that the node agent provides it.
FROM debian:bookworm-slim AS java
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends \
      openjdk-17-jre-headless procps >/dev/null

# Rust, the JDK, Maven and the package caches are mounted from the host during the build.
FROM java AS toolchain
RUN apt-get install -y -qq --no-install-recommends gcc libc6-dev >/dev/null
ENV PATH=/opt/rust/bin:/opt/java/bin:/opt/maven/bin:/usr/bin:/bin JAVA_HOME=/opt/java \
    CARGO_HOME=/opt/cargo CARGO_NET_OFFLINE=true
