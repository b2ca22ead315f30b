package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.instrument.Instrumentation;
import java.lang.reflect.Proxy;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

/** Checks the parsing of the agent's argument and of the STATESTORE_ environment variables. */
final class SettingsTest extends HookTestBase {
    public enum CompressionType { LZ4_COMPRESSION }

    public record RateLimiter(long bytesPerSecond) {}

    /** Records the arguments of its setters. The hook tells RocksDB's options classes apart by their simple names. */
    public static class RecordingOptions {
        final List<Object> values = new ArrayList<>();

        public void setInt(int value) {
            values.add(value);
        }

        public void setLong(long value) {
            values.add(value);
        }

        public void setBoolean(boolean value) {
            values.add(value);
        }

        public void setCompressionType(CompressionType value) {
            values.add(value);
        }

        public void setRateLimiter(RateLimiter value) {
            values.add(value);
        }
    }

    public static final class DBOptions extends RecordingOptions {}

    public static final class Options extends RecordingOptions {
        Object writeBufferManager;

        public Object writeBufferManager() {
            return writeBufferManager;
        }
    }

    public static final class ColumnFamilyOptions extends RecordingOptions {
        BlockBasedTableConfig tableConfig;

        public Object tableFormatConfig() {
            return tableConfig;
        }
    }

    public static final class BlockBasedTableConfig extends RecordingOptions {
        boolean cachesIndex;

        public boolean cacheIndexAndFilterBlocks() {
            return cachesIndex;
        }
    }

    /** Has the methods of both {@code SparkConf} and Scala's immutable map. */
    public record SparkSettings(Map<String, String> entries) {
        public SparkSettings {
            entries = new HashMap<>(entries);
        }

        public boolean contains(String key) {
            return entries.containsKey(key);
        }

        public boolean getBoolean(String key, boolean defaultValue) {
            return contains(key) ? Boolean.parseBoolean(entries.get(key)) : defaultValue;
        }

        public SparkSettings set(String key, String value) {
            entries.put(key, value);
            return this;
        }

        public SparkSettings setIfMissing(String key, String value) {
            return contains(key) ? this : set(key, value);
        }

        public SparkSettings updated(String key, String value) {
            return new SparkSettings(entries).set(key, value);
        }
    }

    private static List<Object> applyOptions(RecordingOptions options) {
        assertSame(options, RocksDbHook.applyOptions(options));
        return options.values;
    }

    private static Map<String, String> applyDriverSettings(Map<String, String> jobSettings) {
        SparkSettings settings = new SparkSettings(jobSettings);
        SparkSettingsHook.applyDriverSettings(settings);
        assertNull(Agent.status.getError());
        return settings.entries();
    }

    /** Starts the agent as a new JVM does, and returns the number of transformers that it registered. */
    private static int runPremain(String argument) {
        List<Object> transformers = new ArrayList<>();
        Agent.status = null;
        Agent.cache = null;
        Agent.premain(argument, (Instrumentation) Proxy.newProxyInstance(
                null, new Class<?>[] {Instrumentation.class}, (_, _, arguments) -> transformers.add(arguments[0])));
        return transformers.size();
    }

    @Test
    void workerArgumentNamesTheCacheAndTheStatusFile() throws Exception {
        Path podDirectory = directory.resolve("pod");
        assertEquals(1, runPremain(cacheDirectory + "," + podDirectory.resolve("hook.json")));
        assertEquals(podDirectory, Agent.workingDirectory);
        publishObject("s3://state/a", "state");
        assertTrue(Agent.cache.canServe("s3://state/a"));
    }

    @Test
    void coordinatorArgumentCreatesNoCache() {
        assertEquals(1, runPremain("coordinator"));
        assertNull(Agent.cache);
    }

    @Test
    void missingArgumentDisablesTheHook() {
        assertEquals(0, runPremain(null));
    }

    @Test
    void rocksDbValuesAreParsedAsTheSetterParameterType() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB",
                "setInt=4 setLong=5000000000 setBoolean=true setCompressionType=LZ4_COMPRESSION");
        assertEquals(List.of(4, 5_000_000_000L, true, CompressionType.LZ4_COMPRESSION), applyOptions(new DBOptions()));
    }

    @Test
    void rateLimiterIsSharedByAllInstances() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB", "setRateLimiter=1024");
        Object rateLimiter = applyOptions(new DBOptions()).getFirst();
        assertEquals(new RateLimiter(1024), rateLimiter);
        assertSame(rateLimiter, applyOptions(new DBOptions()).getFirst());
    }

    @Test
    void prefixSelectsTheOptionsClass() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB", "setInt=1 column.setInt=2 table.setInt=3");
        assertEquals(List.of(1), applyOptions(new DBOptions()));
        assertEquals(List.of(2), applyOptions(new ColumnFamilyOptions()));
        assertEquals(List.of(1, 2), applyOptions(new Options()));
        assertEquals(List.of(3), applyOptions(new BlockBasedTableConfig()));
    }

    @Test
    void bufferAndIndexEntriesRequireAMemoryLimit() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB", "buffer.setInt=1 index.setInt=2");
        Options sparkOptions = new Options();
        ColumnFamilyOptions flinkOptions = new ColumnFamilyOptions();
        BlockBasedTableConfig tableConfig = new BlockBasedTableConfig();
        assertEquals(List.of(), applyOptions(sparkOptions));
        assertEquals(List.of(), applyOptions(flinkOptions));
        assertEquals(List.of(), applyOptions(tableConfig));

        sparkOptions.writeBufferManager = new Object();
        flinkOptions.tableConfig = tableConfig;
        tableConfig.cachesIndex = true;
        assertEquals(List.of(1), applyOptions(sparkOptions));
        assertEquals(List.of(1), applyOptions(flinkOptions));
        assertEquals(List.of(2), applyOptions(tableConfig));
    }

    @Test
    void unknownSetterIsRecordedAsAnError() throws Exception {
        setEnvironmentVariable("STATESTORE_ROCKSDB", "setUnknown=1");
        applyOptions(new DBOptions());
        assertTrue(Agent.status.getError().endsWith("NoSuchMethodException: setUnknown"));
    }

    @Test
    void executorGetsDefaultsAndProfileSettings() throws Exception {
        setEnvironmentVariable("STATESTORE_SPARK_CONF", "a=default b=default");
        setEnvironmentVariable("STATESTORE_SPARK_WRITTEN", "b=profile c=x=y");
        assertEquals(new SparkSettings(Map.of("a", "default", "b", "profile", "c", "x=y")),
                SparkSettingsHook.applyExecutorSettings(new SparkSettings(Map.of())));
    }

    @Test
    void userSettingDisablesAllDefaultsButNotProfileSettings() throws Exception {
        setEnvironmentVariable("STATESTORE_SPARK_CONF_UNLESS", "a z");
        setEnvironmentVariable("STATESTORE_SPARK_CONF", "a=default b=default");
        setEnvironmentVariable("STATESTORE_SPARK_WRITTEN", "c=profile");
        assertEquals(Map.of("a", "job", "c", "profile"), applyDriverSettings(Map.of("a", "job", "c", "job")));
    }

    @Test
    void conditionalDefaultsApplyOnlyIfTheirKeyIsTrue() throws Exception {
        setEnvironmentVariable("STATESTORE_SPARK_CONF_IF", "enabled a=default b=default");
        assertEquals(Map.of(), applyDriverSettings(Map.of()));
        assertEquals(Map.of("enabled", "true", "a", "job", "b", "default"),
                applyDriverSettings(Map.of("enabled", "true", "a", "job")));
    }
}
