# The sandbox's Flink image, plus the Kafka connector and the SQL job.
ARG VERSION
FROM flink:$VERSION
ARG CONNECTOR_JAR
COPY $CONNECTOR_JAR /opt/flink/lib/
# examples/flink-job.yaml submits the jar at this path.
COPY orders-sql.jar /opt/flink/usrlib/self-checking.jar
