import java.util.List;
import org.apache.spark.api.java.function.MapFunction;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.OutputMode;
import org.apache.spark.sql.streaming.StatefulProcessor;
import org.apache.spark.sql.streaming.TTLConfig;
import org.apache.spark.sql.streaming.TimeMode;
import org.apache.spark.sql.streaming.TimerValues;
import org.apache.spark.sql.streaming.Trigger;
import org.apache.spark.sql.streaming.ValueState;
import scala.collection.Iterator;
import scala.jdk.javaapi.CollectionConverters;

/**
 * Counts input lines with transformWithState, and prints the total over all runs.
 *
 * <p>Arguments: input directory, checkpoint location.
 */
public final class TransformQuery {
    private TransformQuery() {}

    public static void main(String[] args) throws Exception {
        SparkSession spark = SparkSession.builder().getOrCreate();
        spark.readStream()
                .textFile(args[0])
                .groupByKey((MapFunction<String, String>) line -> "all", Encoders.STRING())
                .transformWithState(new LineCounter(), TimeMode.None(), OutputMode.Update(), Encoders.LONG())
                .writeStream()
                .outputMode(OutputMode.Update())
                .foreachBatch((VoidFunction2<Dataset<Long>, Long>) (counts, batch) ->
                        System.out.println(counts.collectAsList()))
                .option("checkpointLocation", args[1])
                .trigger(Trigger.AvailableNow())
                .start()
                .awaitTermination();
    }

    private static final class LineCounter extends StatefulProcessor<String, String, Long> {
        private static final long serialVersionUID = 1;

        private transient ValueState<Long> count;

        @Override
        public void init(OutputMode mode, TimeMode time) {
            count = getHandle().getValueState("count", Encoders.LONG(), TTLConfig.NONE());
        }

        @Override
        public Iterator<Long> handleInputRows(String key, Iterator<String> lines, TimerValues timers) {
            count.update((count.exists() ? count.get() : 0) + lines.size());
            return CollectionConverters.asScala(List.of(count.get()).iterator());
        }
    }
}
