import java.nio.ByteBuffer;
import java.util.SplittableRandom;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichFlatMapFunction;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.util.Collector;

/**
 * Writes the initial keys in order, and then deduplicates records at full speed. A duplicate repeats an initial key.
 * Every other record has a new key that sorts between the initial keys.
 *
 * <p>Arguments: initial key count, bytes per initial value, percentage of duplicates.
 */
public final class Deduplicate {
    private static final int GAP_BITS = 24;

    private Deduplicate() {}

    public static void main(String[] args) throws Exception {
        long keyCount = Long.parseLong(args[0]);
        long duplicatePercent = Long.parseLong(args[2]);
        StreamExecutionEnvironment env = StreamExecutionEnvironment.getExecutionEnvironment();
        // With one key group, the initial keys arrive in RocksDB's sort order and need no compaction.
        env.setMaxParallelism(1);
        env.fromSequence(0, Long.MAX_VALUE - 1)
                .keyBy(offset -> computeKey(offset, keyCount, duplicatePercent), Types.LONG)
                .flatMap(new DuplicateFilter(keyCount, Integer.parseInt(args[1]), duplicatePercent))
                .sinkTo(new DiscardingSink<>());
        env.execute("deduplicate");
    }

    private static boolean isDuplicate(long offset, long duplicatePercent) {
        return offset * duplicatePercent % 100 < duplicatePercent;
    }

    private static long computeKey(long offset, long keyCount, long duplicatePercent) {
        long randomIndex = new SplittableRandom(offset).nextLong(keyCount);
        long gap = isDuplicate(offset, duplicatePercent) ? 0 : 1 + offset % ((1 << GAP_BITS) - 1);
        return offset < keyCount ? offset << GAP_BITS : randomIndex << GAP_BITS | gap;
    }

    private static final class DuplicateFilter extends RichFlatMapFunction<Long, Long> {
        private static final long serialVersionUID = 1;

        private final long keyCount;
        private final int valueBytes;
        private final long duplicatePercent;
        private transient ValueState<byte[]> state;
        private transient long lastPrintMs;

        DuplicateFilter(long keyCount, int valueBytes, long duplicatePercent) {
            this.keyCount = keyCount;
            this.valueBytes = valueBytes;
            this.duplicatePercent = duplicatePercent;
        }

        @Override
        public void open(OpenContext context) {
            state = getRuntimeContext().getState(
                    new ValueStateDescriptor<>("seen", PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        }

        @Override
        public void flatMap(Long offset, Collector<Long> out) throws Exception {
            if (offset < keyCount) {
                byte[] value = new byte[valueBytes];
                new SplittableRandom(offset).nextBytes(value);
                state.update(value);
            } else if (state.value() == null) {
                if (isDuplicate(offset, duplicatePercent)) {
                    throw new IllegalStateException("wrong state: the key of offset " + offset + " is missing");
                }
                state.update(ByteBuffer.allocate(Long.BYTES).putLong(offset).array());
                out.collect(offset);
            }
            long nowMs = System.currentTimeMillis();
            if (nowMs - lastPrintMs >= 1000) {
                lastPrintMs = nowMs;
                System.out.println("progress {\"subtask\":0,\"attempt\":0,\"at_ms\":" + nowMs
                        + ",\"offset\":" + offset + "}");
            }
        }
    }
}
