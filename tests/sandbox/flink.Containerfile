# Stock Flink, laid out as in the official image, plus the self-checking job.
FROM java:17 AS engine
RUN groupadd --gid 9999 flink && useradd --uid 9999 --gid flink --home-dir /opt/flink flink
COPY --chown=9999:9999 flink /opt/flink
COPY s5cmd /usr/local/bin/
COPY --chmod=755 docker-entrypoint.sh /
COPY self-checking.jar /opt/flink/usrlib/
ENV FLINK_HOME=/opt/flink PATH=/opt/flink/bin:/usr/local/bin:/usr/bin:/bin
WORKDIR /opt/flink
USER 9999
ENTRYPOINT ["/docker-entrypoint.sh"]
