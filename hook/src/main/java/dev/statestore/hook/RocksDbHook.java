package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;

import java.lang.reflect.Method;
import java.util.HashMap;
import java.util.Map;

/** Callbacks that both engines run when they open RocksDB and when RocksDB throws an exception. */
public final class RocksDbHook {
    /** The Bloom filter and the rate limiter, by type. All RocksDB instances in the JVM share them. */
    private static final Map<Class<?>, Object> SHARED_OBJECTS = new HashMap<>();

    private RocksDbHook() {}

    /**
     * Applies the options for which the engine has no configuration key, and returns {@code options}. Each entry of
     * STATESTORE_ROCKSDB has the form {@code [PREFIX.]SETTER=VALUE}.
     */
    public static synchronized Object applyOptions(Object options) {
        try {
            for (String entry : Agent.splitEnvironmentVariable("STATESTORE_ROCKSDB")) {
                if (isApplicable(entry.substring(0, entry.indexOf('.') + 1), options)) {
                    String[] setting = entry.substring(entry.indexOf('.') + 1).split("=");
                    callSetter(options, setting[0], setting[1]);
                }
            }
        } catch (Throwable failure) {
            Agent.status.recordError("could not apply STATESTORE_ROCKSDB: " + failure);
        }
        return options;
    }

    /**
     * Returns whether an entry with {@code prefix} applies to {@code options}. Flink has separate objects for database
     * and column family options. Spark has both in one {@code Options} object.
     */
    private static boolean isApplicable(String prefix, Object options) throws ReflectiveOperationException {
        String className = options.getClass().getSimpleName();
        boolean isTableConfig = className.equals("BlockBasedTableConfig");
        boolean isColumnFamily = className.equals("Options") || className.equals("ColumnFamilyOptions");
        switch (prefix) {
            case "table.":
                return isTableConfig;
            case "index.":
                return isTableConfig && isMemoryBounded(options);
            case "column.":
                return isColumnFamily;
            case "buffer.":
                return isColumnFamily && isMemoryBounded(options);
            default:
                return className.equals("Options") || className.equals("DBOptions");
        }
    }

    /**
     * Returns whether RocksDB has one shared memory limit. Without it, large write buffers would accumulate, and index
     * partitions would fill the small default block cache.
     */
    private static boolean isMemoryBounded(Object options) throws ReflectiveOperationException {
        switch (options == null ? "" : options.getClass().getSimpleName()) {
            case "Options":
                return callMethod(options, "writeBufferManager") != null;
            case "ColumnFamilyOptions":
                return isMemoryBounded(callMethod(options, "tableFormatConfig"));
            case "BlockBasedTableConfig":
                return (Boolean) callMethod(options, "cacheIndexAndFilterBlocks");
            default:
                return false;
        }
    }

    private static void callSetter(Object options, String name, String value) throws ReflectiveOperationException {
        for (Method setter : options.getClass().getMethods()) {
            if (setter.getName().equals(name) && setter.getParameterCount() == 1) {
                setter.invoke(options, parseValue(setter.getParameterTypes()[0], value));
                return;
            }
        }
        throw new NoSuchMethodException(name);
    }

    private static Object parseValue(Class<?> type, String value) throws ReflectiveOperationException {
        if (type == boolean.class) {
            return Boolean.valueOf(value);
        } else if (type == int.class) {
            return Integer.valueOf(value);
        } else if (type == long.class) {
            return Long.valueOf(value);
        } else if (type.isEnum()) {
            return type.getField(value).get(null);
        } else if (!SHARED_OBJECTS.containsKey(type) && !value.equals("0")) {
            SHARED_OBJECTS.put(type, type.getSimpleName().equals("Filter")
                    ? type.getClassLoader().loadClass("org.rocksdb.BloomFilter")
                            .getConstructor(double.class).newInstance(Double.valueOf(value))
                    : type.getConstructor(long.class).newInstance(Long.valueOf(value)));
        }
        return SHARED_OBJECTS.get(type);
    }

    /** After a corruption error, discards the local files so that the retry downloads them from the object store. */
    public static void onRocksDbException(Object exception) {
        try {
            Object status = callMethod(exception, "getStatus");
            if (status != null && callMethod(status, "getCode").toString().equals("Corruption")) {
                String errorMessage = String.valueOf(((Throwable) exception).getMessage());
                // This must run first, because discardServedFiles can delete the file that errorMessage names.
                FlinkLocalState.invalidateCopies(Agent.workingDirectory, errorMessage);
                Agent.cache.discardServedFiles(errorMessage);
            }
        } catch (Throwable failure) {
            Agent.status.recordError("could not discard cached files: " + failure);
        }
    }
}
