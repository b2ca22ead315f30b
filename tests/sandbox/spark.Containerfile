# Stock Spark, laid out as in the official image, plus S3A and the self-checking query.
FROM java:17 AS engine
RUN apt-get install -y -qq --no-install-recommends libnss-wrapper tini >/dev/null \
    && groupadd --gid 185 spark && useradd --uid 185 --gid spark spark \
    && install -d -m 777 /opt/spark/work-dir
COPY spark /opt/spark
COPY --chmod=755 entrypoint.sh decom.sh /opt/
COPY self-checking.jar /opt/spark/
ENV SPARK_HOME=/opt/spark
WORKDIR /opt/spark/work-dir
USER 185
ENTRYPOINT ["/opt/entrypoint.sh"]
