import java.nio.ByteBuffer;
import java.util.SplittableRandom;
import org.apache.spark.api.java.function.MapFunction;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.StreamingQuery;
import org.apache.spark.sql.streaming.StreamingQueryProgress;

/**
 * Inserts the initial keys in order, and then deduplicates rows at full speed. One row in twenty repeats an initial
 * key. Every other row has a new key that sorts between the initial keys.
 *
 * <p>Arguments: checkpoint location, initial key count, bytes per key, rows per batch.
 */
public final class DeduplicateQuery {
    private DeduplicateQuery() {}

    public static void main(String[] args) throws Exception {
        long keyCount = Long.parseLong(args[1]);
        int keyBytes = Integer.parseInt(args[2]);
        long rowsPerBatch = Long.parseLong(args[3]);
        StreamingQuery query = SparkSession.builder().getOrCreate()
                .readStream().format("rate-micro-batch")
                .option("rowsPerBatch", rowsPerBatch).option("numPartitions", 1).load()
                .map((MapFunction<Row, byte[]>) row -> computeKey(row.getLong(1), keyCount, keyBytes),
                        Encoders.BINARY())
                .dropDuplicates("value")
                .writeStream().format("noop").option("checkpointLocation", args[0]).start();
        for (long lastPrintedBatch = -1; !query.awaitTermination(200); ) {
            StreamingQueryProgress progress = query.lastProgress();
            if (progress != null && progress.batchId() > lastPrintedBatch) {
                lastPrintedBatch = progress.batchId();
                System.out.println("progress {\"executors\":[],\"offset\":" + (lastPrintedBatch + 1) * rowsPerBatch
                        + ",\"due_ms\":0,\"spark\":" + progress.json() + "}");
            }
        }
    }

    private static byte[] computeKey(long offset, long keyCount, int keyBytes) {
        long keyIndex = offset < keyCount ? offset : new SplittableRandom(offset).nextLong(keyCount);
        byte[] key = new byte[keyBytes];
        new SplittableRandom(offset % 20 == 0 ? keyIndex : offset).nextBytes(key);
        return ByteBuffer.wrap(key).putLong(keyIndex).array();
    }
}
