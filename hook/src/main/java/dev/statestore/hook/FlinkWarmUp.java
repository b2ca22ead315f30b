package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.lang.reflect.Method;
import java.nio.file.Path;

/**
 * Loads RocksDB's native library and initializes the object store client in an idle TaskManager, which saves its first
 * task several seconds. This is safe because Flink performs each step once per JVM, under a lock, and retries it after
 * a failure.
 */
final class FlinkWarmUp {
    /** The object store's delegation tokens arrive shortly after the TaskManager registers. */
    private static final long START_DELAY_MS = 1_000;

    private FlinkWarmUp() {}

    static void start(ClassLoader flinkLoader, Path workingDirectory) {
        String checkpointUri = System.getenv("STATESTORE_WARM_UP");
        if (checkpointUri == null) {
            return;
        }
        Thread thread = new Thread(() -> {
            try {
                Thread.sleep(START_DELAY_MS);
                loadRocksDb(flinkLoader, workingDirectory);
                Object path = flinkLoader.loadClass("org.apache.flink.core.fs.Path")
                        .getConstructor(String.class).newInstance(checkpointUri);
                Method existsMethod = flinkLoader.loadClass("org.apache.flink.core.fs.FileSystem")
                        .getMethod("exists", path.getClass());
                existsMethod.invoke(callMethod(path, "getFileSystem"), path);
                System.err.println("statestore: ready for a first task");
            } catch (Throwable failure) {
                // The cause is not logged here, because a task that fails in the same way reports it.
                System.err.println("statestore: the warm-up for a first task failed");
            }
        }, "statestore");
        thread.setDaemon(true);
        thread.start();
    }

    private static void loadRocksDb(ClassLoader flinkLoader, Path directory) throws ReflectiveOperationException {
        Class<?> backendType;
        try {
            backendType = flinkLoader.loadClass("org.apache.flink.state.rocksdb.EmbeddedRocksDBStateBackend");
        } catch (ClassNotFoundException beforeFlink2) {
            backendType = flinkLoader.loadClass("org.apache.flink.contrib.streaming.state.EmbeddedRocksDBStateBackend");
        }
        Method loadMethod = backendType.getDeclaredMethod("ensureRocksDBIsLoaded", String.class);
        loadMethod.setAccessible(true);
        loadMethod.invoke(null, directory.toString());
    }
}
