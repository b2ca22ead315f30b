import java.io.File;
import java.util.Map;
import java.util.Set;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.connector.catalog.SupportsRead;
import org.apache.spark.sql.connector.catalog.Table;
import org.apache.spark.sql.connector.catalog.TableCapability;
import org.apache.spark.sql.connector.catalog.TableProvider;
import org.apache.spark.sql.connector.expressions.Transform;
import org.apache.spark.sql.connector.read.InputPartition;
import org.apache.spark.sql.connector.read.PartitionReader;
import org.apache.spark.sql.connector.read.PartitionReaderFactory;
import org.apache.spark.sql.connector.read.Scan;
import org.apache.spark.sql.connector.read.ScanBuilder;
import org.apache.spark.sql.connector.read.streaming.MicroBatchStream;
import org.apache.spark.sql.connector.read.streaming.Offset;
import org.apache.spark.sql.connector.read.streaming.ReadLimit;
import org.apache.spark.sql.connector.read.streaming.SupportsAdmissionControl;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/**
 * A source of consecutive offsets. Each row also has the first offset of its batch. The first pass over the keys runs
 * at full speed. Later offsets are scheduled by wall-clock time, so an outage causes a backlog. At a rate of 0, no
 * offset follows the first pass until /tmp/resume exists on the driver.
 */
public final class Offsets implements TableProvider, SupportsRead, Scan, MicroBatchStream, SupportsAdmissionControl {
    private static final StructType SCHEMA = new StructType().add("offset", "long").add("start", "long");
    private static final long MAX_BATCH_ROWS = 16_384;

    private static long keyCount;
    private static long rowsPerSecond;
    /** The offset and the time at which rate limiting began. */
    private static volatile long[] clock;

    /** Spark instantiates this class by reflection. */
    public Offsets() {}

    static void configureRate(long keyCount, long rowsPerSecond) {
        Offsets.keyCount = keyCount;
        Offsets.rowsPerSecond = rowsPerSecond;
    }

    static long getDueTimeMs(long offset) {
        return clock == null ? System.currentTimeMillis() : clock[1] + (offset - clock[0]) * 1000 / rowsPerSecond;
    }

    @Override
    public Offset latestOffset(Offset last, ReadLimit limit) {
        long start = ((LongOffset) last).value;
        long nowMs = System.currentTimeMillis();
        if (start >= keyCount && rowsPerSecond == 0) {
            return new LongOffset(new File("/tmp/resume").exists() ? start + 1 : start);
        }
        if (start >= keyCount && clock == null) {
            clock = new long[] {start, nowMs};
        }
        long dueOffset = start < keyCount ? keyCount : clock[0] + 1 + (nowMs - clock[1]) * rowsPerSecond / 1000;
        return new LongOffset(Math.min(dueOffset, start + MAX_BATCH_ROWS));
    }

    @Override
    public InputPartition[] planInputPartitions(Offset from, Offset to) {
        long start = ((LongOffset) from).value;
        long end = ((LongOffset) to).value;
        // With two partitions, losing an executor also loses shuffle output.
        return new InputPartition[] {
            new Range(start, start, (start + end) / 2), new Range(start, (start + end) / 2, end)
        };
    }

    @Override
    public PartitionReaderFactory createReaderFactory() {
        return partition -> new Reader((Range) partition);
    }

    @Override
    public Offset latestOffset() {
        throw new UnsupportedOperationException("Spark must call latestOffset(Offset, ReadLimit) instead");
    }

    @Override
    public Offset initialOffset() {
        return new LongOffset(0);
    }

    @Override
    public Offset deserializeOffset(String json) {
        return new LongOffset(Long.parseLong(json));
    }

    @Override
    public void commit(Offset end) {}

    @Override
    public void stop() {}

    @Override
    public StructType inferSchema(CaseInsensitiveStringMap options) {
        return SCHEMA;
    }

    @Override
    public Table getTable(StructType schema, Transform[] partitioning, Map<String, String> properties) {
        return this;
    }

    @Override
    public String name() {
        return "offsets";
    }

    @Override
    @Deprecated
    @SuppressWarnings("deprecation") // Spark 3.5 has no replacement for this method.
    public StructType schema() {
        return SCHEMA;
    }

    @Override
    public Set<TableCapability> capabilities() {
        return Set.of(TableCapability.MICRO_BATCH_READ);
    }

    @Override
    public ScanBuilder newScanBuilder(CaseInsensitiveStringMap options) {
        return () -> this;
    }

    @Override
    public StructType readSchema() {
        return SCHEMA;
    }

    @Override
    public MicroBatchStream toMicroBatchStream(String checkpoint) {
        return this;
    }

    private static final class LongOffset extends Offset {
        final long value;

        LongOffset(long value) {
            this.value = value;
        }

        @Override
        public String json() {
            return Long.toString(value);
        }
    }

    private record Range(long batchStart, long from, long to) implements InputPartition {}

    private static final class Reader implements PartitionReader<InternalRow> {
        private final Range range;
        private long offset;

        Reader(Range range) {
            this.range = range;
            offset = range.from() - 1;
        }

        @Override
        public boolean next() {
            return ++offset < range.to();
        }

        @Override
        public InternalRow get() {
            return new GenericInternalRow(new Object[] {offset, range.batchStart()});
        }

        @Override
        public void close() {}
    }
}
