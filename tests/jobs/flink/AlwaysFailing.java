import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;

/** Fails on its first record after every restart, as a job with a poison record does. */
public final class AlwaysFailing {
    private AlwaysFailing() {}

    public static void main(String[] args) throws Exception {
        StreamExecutionEnvironment env = StreamExecutionEnvironment.getExecutionEnvironment();
        env.fromSequence(0, Long.MAX_VALUE - 1).map(new FailingMapper()).sinkTo(new DiscardingSink<>());
        env.execute("always-failing");
    }

    private static final class FailingMapper implements MapFunction<Long, Long> {
        private static final long serialVersionUID = 1;

        @Override
        public Long map(Long offset) {
            throw new IllegalArgumentException("cannot process offset " + offset);
        }
    }
}
