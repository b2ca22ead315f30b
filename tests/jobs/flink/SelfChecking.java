import java.io.File;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.LongStream;
import org.apache.flink.api.common.functions.FlatMapFunction;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichFlatMapFunction;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple3;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.util.Collector;

/**
 * A job whose state is a function of its source offset, so that it can detect an incorrect restore.
 *
 * <p>Offset n writes incompressible bytes derived from n to key {@code n % keyCount}. Before the write, the job
 * compares the stored value with the expected one, for that key and for a rotating sample of other keys (the audits).
 * The first pass over the keys runs at full speed. Later offsets are scheduled by wall-clock time, so an outage causes
 * a backlog.
 *
 * <p>Arguments: key count, bytes per value, writes per second, audits per write. With 0 writes per second, the job is
 * idle after the first pass, and repeats that pass once /tmp/resume exists on the worker.
 *
 * <p>A fifth argument, for large states, is the number of key groups whose values have the full size. The values of the
 * other key groups have a sixteenth of it. With that argument, the first pass writes the keys in RocksDB's order, so
 * that it needs no compaction.
 */
public final class SelfChecking {
    /** Flink's default for a parallelism of up to 85. */
    private static final int KEY_GROUP_COUNT = 128;

    private static final int SMALL_VALUE_DIVISOR = 16;

    private SelfChecking() {}

    public static void main(String[] args) throws Exception {
        long keyCount = Long.parseLong(args[0]);
        int valueBytes = Integer.parseInt(args[1]);
        boolean isFillSorted = args.length > 4;
        int largeKeyGroupCount = args.length > 4 ? Integer.parseInt(args[4]) : KEY_GROUP_COUNT;
        StreamExecutionEnvironment env = StreamExecutionEnvironment.getExecutionEnvironment();
        env.fromSequence(0, Long.MAX_VALUE - 1)
                .setParallelism(1)
                .uid("offsets")
                .flatMap(new RateLimiter(keyCount, Long.parseLong(args[2]), Integer.parseInt(args[3]), isFillSorted))
                .setParallelism(1)
                .uid("pace")
                .keyBy(record -> record.f0, Types.LONG)
                .flatMap(new StateChecker(keyCount, valueBytes, largeKeyGroupCount))
                .uid("check")
                .name("check")
                .sinkTo(new DiscardingSink<>())
                .uid("sink");
        env.execute("self-checking");
    }

    private static int computeKeyGroup(long key) {
        return KeyGroupRangeAssignment.assignToKeyGroup(key, KEY_GROUP_COUNT);
    }

    /** Maps an offset to records of (key, offset, scheduled time in ms). */
    private static final class RateLimiter
            implements FlatMapFunction<Long, Tuple3<Long, Long, Long>>, CheckpointedFunction {
        private static final long serialVersionUID = 1;
        /** A prime, so that the audits visit every key once per pass, in a non-sequential order. */
        private static final long STRIDE = 1_000_003;

        private final long keyCount;
        private final long writesPerSecond;
        private final int auditsPerWrite;
        private final boolean isFillSorted;
        /** A new job submission resets {@code clock}. A failover keeps it. */
        private final long submissionMs = System.currentTimeMillis();

        private transient ListState<long[]> clockState;
        /** The submission time, then the offset and the time at which rate limiting began. */
        private transient long[] clock;

        private transient long[] sortedKeys;

        RateLimiter(long keyCount, long writesPerSecond, int auditsPerWrite, boolean isFillSorted) {
            this.keyCount = keyCount;
            this.writesPerSecond = writesPerSecond;
            this.auditsPerWrite = auditsPerWrite;
            this.isFillSorted = isFillSorted;
        }

        /** Returns the key at {@code index} in RocksDB's order, which is by key group and then by key. */
        private long getSortedKey(long index) {
            if (sortedKeys == null) {
                sortedKeys = LongStream.range(0, keyCount)
                        .map(key -> computeKeyGroup(key) * keyCount + key)
                        .sorted()
                        .map(sortKey -> sortKey % keyCount)
                        .toArray();
            }
            return sortedKeys[Math.toIntExact(index)];
        }

        @Override
        public void flatMap(Long offset, Collector<Tuple3<Long, Long, Long>> out) throws InterruptedException {
            long nowMs = System.currentTimeMillis();
            if (offset < keyCount) {
                long key = isFillSorted ? getSortedKey(offset) : offset;
                out.collect(Tuple3.of(key, key, nowMs));
                return;
            }
            if (writesPerSecond == 0) {
                Thread.sleep(20);
                if (new File("/tmp/resume").exists()) {
                    out.collect(Tuple3.of(offset % keyCount, offset % keyCount, nowMs));
                }
                return;
            }
            if (clock == null || clock[0] != submissionMs) {
                clock = new long[] {submissionMs, offset, nowMs};
            }
            long dueMs = clock[2] + (offset - clock[1]) * 1000 / writesPerSecond;
            if (dueMs > nowMs + 20) {
                Thread.sleep(dueMs - nowMs);
            }
            for (int index = 0; index < auditsPerWrite; index++) {
                long key = (offset * auditsPerWrite + index) % keyCount * STRIDE % keyCount;
                if (key != offset % keyCount) {
                    out.collect(Tuple3.of(key, offset, dueMs));
                }
            }
            out.collect(Tuple3.of(offset % keyCount, offset, dueMs));
        }

        @Override
        public void snapshotState(FunctionSnapshotContext context) throws Exception {
            clockState.update(clock == null ? List.of() : List.of(clock));
        }

        @Override
        public void initializeState(FunctionInitializationContext context) throws Exception {
            clockState = context.getOperatorStateStore().getListState(
                    new ListStateDescriptor<>("clock", PrimitiveArrayTypeInfo.LONG_PRIMITIVE_ARRAY_TYPE_INFO));
            Iterator<long[]> restored = clockState.get().iterator();
            clock = restored.hasNext() ? restored.next() : null;
        }
    }

    /** Stores and verifies the state. Prints a progress line for the first record, and then once a second. */
    private static final class StateChecker extends RichFlatMapFunction<Tuple3<Long, Long, Long>, Long> {
        private static final long serialVersionUID = 1;

        private final long keyCount;
        private final int valueBytes;
        private final int largeKeyGroupCount;
        private transient ValueState<byte[]> state;
        private transient long openedMs;
        private transient long checkedCount;
        private transient long lastPrintMs;

        StateChecker(long keyCount, int valueBytes, int largeKeyGroupCount) {
            this.keyCount = keyCount;
            this.valueBytes = valueBytes;
            this.largeKeyGroupCount = largeKeyGroupCount;
        }

        @Override
        public void open(OpenContext context) {
            openedMs = System.currentTimeMillis();
            state = getRuntimeContext().getState(
                    new ValueStateDescriptor<>("values", PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        }

        @Override
        public void flatMap(Tuple3<Long, Long, Long> record, Collector<Long> out) throws Exception {
            long key = record.f0;
            long offset = record.f1;
            if (offset >= keyCount) {
                long lastWriteOffset = offset - 1 - Math.floorMod(offset - 1 - key, keyCount);
                byte[] stored = state.value();
                if (!Arrays.equals(stored, computeValue(lastWriteOffset))) {
                    throw new IllegalStateException("wrong state: at offset " + offset + ", key " + key
                            + " should hold the value of offset " + lastWriteOffset + " but holds "
                            + (stored == null ? "nothing" : "that of " + ByteBuffer.wrap(stored).getLong()));
                }
                checkedCount++;
            }
            if (key == offset % keyCount) {
                state.update(computeValue(offset));
            }
            long nowMs = System.currentTimeMillis();
            if (nowMs - lastPrintMs >= 1000) {
                lastPrintMs = nowMs;
                System.out.println("progress {\"subtask\":" + getRuntimeContext().getTaskInfo().getIndexOfThisSubtask()
                        + ",\"attempt\":" + getRuntimeContext().getTaskInfo().getAttemptNumber()
                        + ",\"opened_ms\":" + openedMs
                        + ",\"at_ms\":" + nowMs + ",\"offset\":" + offset + ",\"checked\":" + checkedCount
                        + ",\"lag_ms\":" + (nowMs - record.f2) + "}");
            }
        }

        private byte[] computeValue(long offset) {
            boolean isLarge = computeKeyGroup(offset % keyCount) < largeKeyGroupCount;
            ByteBuffer value = ByteBuffer.allocate(isLarge ? valueBytes : valueBytes / SMALL_VALUE_DIVISOR)
                    .putLong(offset);
            SplittableRandom random = new SplittableRandom(offset);
            while (value.remaining() >= Long.BYTES) {
                value.putLong(random.nextLong());
            }
            return value.array();
        }
    }
}
