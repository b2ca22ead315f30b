import java.util.SplittableRandom;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;

/**
 * Writes incompressible values to random keys. For 5 s of every 30 s, it writes at ten times the base rate.
 *
 * <p>Arguments: key count, bytes per value, base rate in writes per second.
 */
public final class Bursts {
    private static final double BASE_RATE_SECONDS = 25;
    private static final double BURST_SECONDS = 5;
    private static final double BURST_FACTOR = 10;

    private Bursts() {}

    public static void main(String[] args) throws Exception {
        long keyCount = Long.parseLong(args[0]);
        StreamExecutionEnvironment env = StreamExecutionEnvironment.getExecutionEnvironment();
        env.fromSequence(0, Long.MAX_VALUE - 1)
                .map(new RateLimiter(Double.parseDouble(args[2])))
                .keyBy(offset -> new SplittableRandom(offset).nextLong(keyCount), Types.LONG)
                .map(new StateWriter(Integer.parseInt(args[1])))
                .sinkTo(new DiscardingSink<>());
        env.execute("bursts");
    }

    private static final class RateLimiter extends RichMapFunction<Long, Long> {
        private static final long serialVersionUID = 1;

        private final double writesPerSecond;
        private transient long startMs;

        RateLimiter(double writesPerSecond) {
            this.writesPerSecond = writesPerSecond;
        }

        @Override
        public Long map(Long offset) throws InterruptedException {
            if (offset == 0) {
                startMs = System.currentTimeMillis();
            }
            // Work is measured in seconds at the base rate.
            double totalWork = offset / writesPerSecond;
            double cycleWork = BASE_RATE_SECONDS + BURST_FACTOR * BURST_SECONDS;
            double burstWork = Math.max(0, totalWork % cycleWork - BASE_RATE_SECONDS);
            double dueSeconds = Math.floor(totalWork / cycleWork) * (BASE_RATE_SECONDS + BURST_SECONDS)
                    + totalWork % cycleWork - burstWork + burstWork / BURST_FACTOR;
            long delayMs = startMs + (long) (1000 * dueSeconds) - System.currentTimeMillis();
            if (delayMs > 20) {
                Thread.sleep(delayMs);
            }
            return offset;
        }
    }

    private static final class StateWriter extends RichMapFunction<Long, Long> {
        private static final long serialVersionUID = 1;

        private final int valueBytes;
        private transient ValueState<byte[]> state;

        StateWriter(int valueBytes) {
            this.valueBytes = valueBytes;
        }

        @Override
        public void open(OpenContext context) {
            state = getRuntimeContext().getState(
                    new ValueStateDescriptor<>("values", PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        }

        @Override
        public Long map(Long offset) throws Exception {
            byte[] value = new byte[valueBytes];
            new SplittableRandom(offset).nextBytes(value);
            state.update(value);
            return offset;
        }
    }
}
