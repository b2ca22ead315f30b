import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.function.FlatMapFunction;
import org.apache.spark.api.java.function.MapFunction;
import org.apache.spark.api.java.function.MapGroupsWithStateFunction;
import org.apache.spark.api.java.function.MapPartitionsFunction;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.GroupState;
import org.apache.spark.sql.streaming.StreamingQueryListener;
import org.apache.spark.sql.streaming.Trigger;
import scala.Tuple3;

/**
 * A query whose state is a function of its source offset, so that it can detect an incorrect restore.
 *
 * <p>Offset n writes incompressible bytes derived from n to key {@code n % keyCount}. Before the write, the query
 * compares the stored value with the expected one, for that key and for a rotating sample of other keys (the audits).
 *
 * <p>Arguments: checkpoint location, key count, bytes per value, writes per second, audits per write. If
 * {@code spark.test.join} is set, a second query runs a join and another stateful operator in the same stage.
 */
public final class SelfCheckingQuery {
    /** A prime, so that the audits visit every key once per pass, in a non-sequential order. */
    private static final long STRIDE = 1_000_003;
    private static final String QUERY_NAME = "checking";
    private static final long NO_WRITE = -1;
    /** Maps a batch id to the executor that ran each state partition. */
    private static final Map<Long, List<String>> EXECUTORS_BY_BATCH = new ConcurrentHashMap<>();

    private SelfCheckingQuery() {}

    public static void main(String[] args) throws Exception {
        long keyCount = Long.parseLong(args[1]);
        int valueBytes = Integer.parseInt(args[2]);
        int auditsPerWrite = Integer.parseInt(args[4]);
        Offsets.configureRate(keyCount, Long.parseLong(args[3]));

        SparkSession spark = SparkSession.builder().appName("renamed in code").getOrCreate();
        spark.streams().addListener(new ProgressPrinter());
        spark.readStream().format(Offsets.class.getName()).load()
                .flatMap((FlatMapFunction<Row, Tuple3<Long, Long, Long>>)
                                row -> createRecords(row, keyCount, auditsPerWrite),
                        Encoders.tuple(Encoders.LONG(), Encoders.LONG(), Encoders.LONG()))
                // Spark stores numbers little-endian. Reversing the bytes writes keys in RocksDB's sort order.
                .groupByKey((MapFunction<Tuple3<Long, Long, Long>, Long>)
                        record -> Long.reverseBytes(record._1()), Encoders.LONG())
                .mapGroupsWithState(
                        (MapGroupsWithStateFunction<Long, Tuple3<Long, Long, Long>, byte[], Long>)
                                (key, records, state) -> checkAndUpdateState(records, state, keyCount, valueBytes),
                        Encoders.BINARY(), Encoders.LONG())
                .writeStream()
                .outputMode("update")
                .trigger(Trigger.ProcessingTime(2000))
                .option("checkpointLocation", args[0])
                .foreachBatch((VoidFunction2<Dataset<Long>, Long>) (rows, batch) -> EXECUTORS_BY_BATCH.put(batch,
                        rows.mapPartitions((MapPartitionsFunction<Long, String>) SelfCheckingQuery::getExecutorId,
                                        Encoders.STRING())
                                .collectAsList()))
                .queryName(QUERY_NAME)
                .start();
        if (spark.conf().getOption("spark.test.join").isDefined()) {
            createRateStream(spark).join(createRateStream(spark), "value").dropDuplicates("value")
                    .writeStream()
                    .format("noop")
                    .trigger(Trigger.ProcessingTime(10_000))
                    .option("checkpointLocation", args[0] + "-join")
                    .start();
        }
        spark.streams().awaitAnyTermination();
    }

    private static Dataset<Row> createRateStream(SparkSession spark) {
        return spark.readStream().format("rate").option("rowsPerSecond", 10).load().select("value");
    }

    /** Maps an offset to records of (key, offset to write, first offset of the batch). */
    private static Iterator<Tuple3<Long, Long, Long>> createRecords(Row row, long keyCount, int auditsPerWrite) {
        long offset = row.getLong(0);
        List<Tuple3<Long, Long, Long>> records = new ArrayList<>();
        records.add(new Tuple3<>(offset % keyCount, offset, row.getLong(1)));
        for (int index = 0; index < auditsPerWrite && offset >= keyCount; index++) {
            records.add(new Tuple3<>(
                    (offset * auditsPerWrite + index) % keyCount * STRIDE % keyCount, NO_WRITE, row.getLong(1)));
        }
        return records.iterator();
    }

    private static long checkAndUpdateState(
            Iterator<Tuple3<Long, Long, Long>> records, GroupState<byte[]> state, long keyCount, int valueBytes) {
        Tuple3<Long, Long, Long> first = records.next();
        long key = first._1();
        long lastWriteOffset = first._3() - 1 - Math.floorMod(first._3() - 1 - key, keyCount);
        byte[] stored = state.exists() ? state.get() : null;
        if (!Arrays.equals(stored, lastWriteOffset < 0 ? null : computeValue(lastWriteOffset, valueBytes))) {
            throw new IllegalStateException("wrong state: at offset " + first._3() + ", key " + key
                    + " should hold the value of offset " + lastWriteOffset + " but holds "
                    + (stored == null ? "nothing" : "that of " + ByteBuffer.wrap(stored).getLong()));
        }
        long writeOffset = first._2();
        while (records.hasNext()) {
            writeOffset = Math.max(writeOffset, records.next()._2());
        }
        if (writeOffset != NO_WRITE) {
            state.update(computeValue(writeOffset, valueBytes));
        }
        return key;
    }

    private static byte[] computeValue(long offset, int valueBytes) {
        ByteBuffer value = ByteBuffer.allocate(valueBytes).putLong(offset);
        SplittableRandom random = new SplittableRandom(offset);
        while (value.remaining() >= Long.BYTES) {
            value.putLong(random.nextLong());
        }
        return value.array();
    }

    private static Iterator<String> getExecutorId(Iterator<Long> rows) {
        // The state is committed only once every row has been read.
        rows.forEachRemaining(row -> {});
        return List.of(SparkEnv.get().executorId()).iterator();
    }

    /** Prints a line for each committed batch. */
    private static final class ProgressPrinter extends StreamingQueryListener {
        private static final long serialVersionUID = 1;

        @Override
        public void onQueryProgress(QueryProgressEvent event) {
            List<String> executors = QUERY_NAME.equals(event.progress().name())
                    ? EXECUTORS_BY_BATCH.remove(event.progress().batchId())
                    : null;
            if (executors != null) {
                long offset = Long.parseLong(event.progress().sources()[0].endOffset());
                System.out.println("progress {\"executors\":" + executors + ",\"offset\":" + offset
                        + ",\"due_ms\":" + Offsets.getDueTimeMs(offset)
                        + ",\"spark\":" + event.progress().json() + "}");
            }
        }

        @Override
        public void onQueryStarted(QueryStartedEvent event) {}

        @Override
        public void onQueryTerminated(QueryTerminatedEvent event) {}
    }
}
