import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Random;
import org.apache.flink.api.common.JobID;
import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/**
 * Runs a small job in this JVM, takes a checkpoint or savepoint, and halts without cleaning up.
 * It uses only API that Flink has had from 1.15 to 2.3.
 *
 * <p>Arguments: a file for the snapshot's path; CHECKPOINT, NATIVE or CANONICAL; key=value settings.
 */
public final class WriteCheckpoint {
    private WriteCheckpoint() {}

    public static void main(String[] args) {
        try {
            Files.writeString(Paths.get(args[0]), takeSnapshot(args));
            Runtime.getRuntime().halt(0);
        } catch (Exception failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static String takeSnapshot(String[] args) throws Exception {
        Configuration settings = new Configuration();
        for (int index = 2; index < args.length; index++) {
            String[] setting = args[index].split("=", 2);
            settings.setString(setting[0], setting[1]);
        }
        StreamExecutionEnvironment env = new StreamExecutionEnvironment(settings);
        env.setParallelism(2).setMaxParallelism(4);
        env.fromSequence(0, Long.MAX_VALUE - 1).keyBy(offset -> offset % 500, Types.LONG).map(new StateWriter());

        MiniCluster cluster = new MiniCluster(new MiniClusterConfiguration.Builder()
                .setConfiguration(settings).setNumSlotsPerTaskManager(2).withRandomPorts().build());
        cluster.start();
        JobID jobId = cluster.submitJob(env.getStreamGraph().getJobGraph()).get().getJobID();
        Thread.sleep(7000);
        String path = null;
        if (args[1].equals("CHECKPOINT")) {
            // The second checkpoint references files that the first one uploaded.
            for (int index = 0; index < 2; index++) {
                path = cluster.triggerCheckpoint(jobId).get();
                Thread.sleep(1000);
            }
            return path;
        }
        return cluster.triggerSavepoint(jobId, null, false, SavepointFormatType.valueOf(args[1])).get();
    }

    /** Processes slowly, so that an unaligned checkpoint has in-flight records to store. */
    private static final class StateWriter implements MapFunction<Long, Long>, CheckpointedFunction {
        private static final long serialVersionUID = 1;

        private transient ValueState<byte[]> keyedState;
        private transient ListState<byte[]> operatorState;

        @Override
        public Long map(Long offset) throws Exception {
            keyedState.update(generateRandomBytes(offset, 100));
            Thread.sleep(1);
            return offset;
        }

        @Override
        public void snapshotState(FunctionSnapshotContext context) throws Exception {
            operatorState.clear();
            operatorState.add(generateRandomBytes(0, 3000));
        }

        @Override
        public void initializeState(FunctionInitializationContext context) throws Exception {
            keyedState = context.getKeyedStateStore().getState(new ValueStateDescriptor<>("keyed", byte[].class));
            operatorState = context.getOperatorStateStore()
                    .getListState(new ListStateDescriptor<>("unkeyed", byte[].class));
        }

        private static byte[] generateRandomBytes(long seed, int length) {
            byte[] bytes = new byte[length];
            new Random(seed).nextBytes(bytes);
            return bytes;
        }
    }
}
