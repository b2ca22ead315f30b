# The operator runs spark-submit, so its image must contain Spark.
FROM spark:4.3.0
COPY spark-operator /usr/bin/
ENTRYPOINT ["tini", "--", "spark-operator"]
