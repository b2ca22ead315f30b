package dev.statestore.hook;

import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.security.ProtectionDomain;

/**
 * The Java agent's entry point. A worker passes {@code -javaagent:statestore-hook.jar=CACHE_DIRECTORY,STATUS_FILE}. A
 * JobManager or a Spark driver passes {@code =coordinator}.
 *
 * <p>This class only selects the engine classes to instrument. If instrumenting a class fails, the JVM loads the
 * original.
 */
public final class Agent implements ClassFileTransformer {
    static Status status;
    /** Null in a coordinator. */
    static Cache cache;
    /** The pod's directory on the node, which contains the status file. Null in a coordinator. */
    static Path workingDirectory;

    private Agent() {}

    public static void premain(String arguments, Instrumentation instrumentation) {
        try {
            if (status != null) {
                return;
            } else if (!arguments.contains(",")) {
                status = new Status(null);
            } else {
                String[] paths = arguments.split(",", 2);
                status = new Status(Paths.get(paths[1]));
                workingDirectory = Paths.get(paths[1]).getParent();
                cache = new Cache(Paths.get(paths[0]), status);
            }
            // The transformer uses this class for JDK classes too. Loading it then could need the JDK class that is
            // being loaded, and fail with a ClassCircularityError.
            Class.forName(FlinkSlotRewriter.class.getName());
            instrumentation.addTransformer(new Agent());
        } catch (Throwable failure) {
            // An exception here would stop the JVM from starting.
            System.err.println("statestore: the hook is off; expected the argument CACHE_DIRECTORY,STATUS_FILE, got "
                    + arguments + ": " + failure);
        }
    }

    /** Returns the space-separated entries of {@code variable}, or none if it is unset. */
    static String[] splitEnvironmentVariable(String variable) {
        String value = System.getenv(variable);
        return value == null ? new String[0] : value.split(" ");
    }

    @Override
    public byte[] transform(
            ClassLoader loader, String className, Class<?> redefined, ProtectionDomain domain, byte[] bytecode) {
        try {
            if (className == null) {
                return null;
            }
            byte[] instrumented = cache == null
                    ? instrumentCoordinatorClass(className, bytecode)
                    : instrumentWorkerClass(loader, className, bytecode);
            // Instrumented code must resolve the hook to this copy of its classes, or it fails during a restore.
            if (instrumented != null && Class.forName(Agent.class.getName(), false, loader) != Agent.class) {
                throw new ClassNotFoundException("the class loader has another copy of the hook");
            }
            return instrumented;
        } catch (Throwable failure) {
            status.recordFatalError("could not instrument " + className + ": " + failure);
            return null;
        }
    }

    static byte[] instrumentWorkerClass(ClassLoader loader, String className, byte[] bytecode) throws Exception {
        switch (className) {
            // The status is not initialized in premain, because helper JVMs in the pod also load the hook and would
            // overwrite the status file.
            case "org/apache/flink/runtime/taskexecutor/TaskManagerRunner":
                status.initialize();
                return null;
            case "org/apache/flink/runtime/taskexecutor/EstablishedResourceManagerConnection":
                FlinkWarmUp.start(loader, workingDirectory);
                FlinkAccessProbe.startServer(loader);
                return null;
            case "org/apache/spark/scheduler/cluster/k8s/KubernetesExecutorBackend":
                status.initialize();
                SparkExecutorHook.installTerminationHandler();
                return null;
            case "org/apache/flink/contrib/streaming/state/RocksDBStateDownloader":
            case "org/apache/flink/state/rocksdb/RocksDBStateDownloader":
                return Rewriter.instrumentFlinkDownloader(bytecode);
            case "org/apache/flink/contrib/streaming/state/RocksDBResourceContainer":
            case "org/apache/flink/state/rocksdb/RocksDBResourceContainer":
                return splitEnvironmentVariable("STATESTORE_ROCKSDB").length == 0
                        ? null
                        : Rewriter.instrumentFlinkOptions(bytecode);
            case "org/apache/spark/sql/execution/streaming/state/RocksDB":
                return Rewriter.instrumentSparkOptions(bytecode);
            case "org/apache/spark/sql/execution/streaming/state/RocksDBMemoryManager$":
                return Rewriter.instrumentSparkBlockCache(bytecode);
            case "org/apache/spark/sql/execution/streaming/state/RocksDBFileManager":
                return Rewriter.instrumentSparkDownloader(bytecode);
            case "org/apache/spark/sql/execution/streaming/state/StateStoreConf":
                return Rewriter.instrumentSparkExecutorSettings(bytecode);
            case "org/rocksdb/RocksDBException":
                return Rewriter.instrumentRocksDbException(bytecode);
            default:
                return FlinkSlotRewriter.instrumentWorkerClass(className, bytecode);
        }
    }

    static byte[] instrumentCoordinatorClass(String className, byte[] bytecode) {
        switch (className) {
            case "org/apache/flink/runtime/entrypoint/ClusterEntrypoint":
                RouteServer.start(FlinkJobReport::formatFields);
                return null;
            case "org/apache/flink/runtime/resourcemanager/ResourceManager":
                return Rewriter.instrumentFlinkResourceManager(bytecode);
            case "org/apache/flink/runtime/executiongraph/failover/ExponentialDelayRestartBackoffTimeStrategy":
                return Rewriter.instrumentFlinkRestartStrategy(bytecode);
            case "org/apache/spark/HeartbeatReceiver":
                return Rewriter.instrumentSparkHeartbeatReceiver(bytecode);
            case "org/apache/spark/scheduler/TaskSchedulerImpl":
                RouteServer.start(SparkDriverReport::formatFields);
                return null;
            case "org/apache/spark/sql/execution/streaming/state/StateStoreCoordinatorRef":
                return Rewriter.instrumentSparkStateStoreCoordinator(bytecode);
            case "org/apache/spark/sql/streaming/StreamingQueryListener$QueryProgressEvent":
                return Rewriter.instrumentSparkProgressEvent(bytecode);
            case "org/apache/spark/sql/execution/streaming/FileStreamSink":
            case "org/apache/spark/sql/execution/streaming/sinks/FileStreamSink": // 4.1 and later
                return Rewriter.instrumentSparkFileSink(bytecode);
            case "org/apache/spark/SparkConf":
                return Rewriter.instrumentSparkDriverSettings(bytecode);
            case "org/apache/spark/rdd/RDD":
                return Rewriter.instrumentSparkRdd(bytecode);
            case "org/apache/spark/scheduler/TaskSetManager":
                return Rewriter.instrumentSparkTaskSetManager(bytecode);
            default:
                return FlinkSlotRewriter.instrumentCoordinatorClass(className, bytecode);
        }
    }
}
