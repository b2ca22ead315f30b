import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.StreamingQuery;
import org.apache.spark.sql.streaming.StreamingQueryProgress;
import org.apache.spark.sql.streaming.Trigger;

/**
 * Writes each batch's number, once, to the file sink in {@code spark.test.output}.
 *
 * <p>Argument: checkpoint location.
 */
public final class FileSinkQuery {
    private FileSinkQuery() {}

    public static void main(String[] args) throws Exception {
        SparkSession spark = SparkSession.builder().getOrCreate();
        StreamingQuery query = spark.readStream().format("rate-micro-batch").option("rowsPerBatch", 1).load()
                .select("value").dropDuplicates("value")
                .writeStream().format("csv").trigger(Trigger.ProcessingTime(1000))
                .option("checkpointLocation", args[0]).start(spark.conf().get("spark.test.output"));
        for (long lastPrintedBatch = -1; !query.awaitTermination(200); ) {
            StreamingQueryProgress progress = query.lastProgress();
            if (progress != null && progress.batchId() > lastPrintedBatch) {
                lastPrintedBatch = progress.batchId();
                System.out.println("progress {\"executors\":[],\"offset\":" + lastPrintedBatch
                        + ",\"due_ms\":0,\"spark\":" + progress.json() + "}");
            }
        }
    }
}
