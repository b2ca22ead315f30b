package dev.statestore.hook;

import java.io.IOException;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.time.Instant;
import java.util.Map;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Gives each test the state of a new worker: an empty cache, an empty status and no STATESTORE_ variable. */
@Timeout(30)
abstract class HookTestBase {
    /** The Rust tests read the same files. */
    static final Path PROTOCOL_FIXTURES = Path.of("../tests/fixtures/protocol");

    @TempDir
    Path directory;
    Path cacheDirectory;
    Path statusFile;

    @BeforeEach
    void resetAgent() throws Exception {
        cacheDirectory = directory.resolve("cache");
        statusFile = directory.resolve("hook.json");
        for (String name : new String[] {"objects", "sums", "wanted"}) {
            Files.createDirectories(cacheDirectory.resolve(name));
        }
        Agent.status = new Status(statusFile);
        Agent.cache = new Cache(cacheDirectory, Agent.status);
        Agent.workingDirectory = directory;
        getMutableEnvironment().keySet().removeIf(name -> name.startsWith("STATESTORE_"));
    }

    static void setEnvironmentVariable(String name, String value) throws ReflectiveOperationException {
        getMutableEnvironment().put(name, value);
    }

    @SuppressWarnings("unchecked")
    private static Map<String, String> getMutableEnvironment() throws ReflectiveOperationException {
        Field backingMap = System.getenv().getClass().getDeclaredField("m");
        backingMap.setAccessible(true);
        return (Map<String, String>) backingMap.get(System.getenv());
    }

    /** Adds {@code contents} to the cache as the follower does, and returns the object's path. */
    Path publishObject(String uri, String contents) throws Exception {
        String key = Cache.computeKey(uri);
        Files.writeString(cacheDirectory.resolve("sums").resolve(key), contents.length() + "\n\n0 12345\n");
        Path partialFile = Files.writeString(cacheDirectory.resolve("partial"), contents);
        return Files.move(partialFile, cacheDirectory.resolve("objects").resolve(key));
    }

    void writeHeartbeat(long ageSeconds) throws IOException {
        Path heartbeat = Files.writeString(cacheDirectory.resolve("heartbeat"), "\n");
        Files.setLastModifiedTime(heartbeat, FileTime.from(Instant.now().minusSeconds(ageSeconds)));
    }

    /** Returns the linked, awaited and missed bytes of the status file's only period, separated by commas. */
    String readByteCounts() throws IOException {
        return Files.readString(statusFile).replaceAll("(?s).*\"periods\":\\[\\[\\d+, ([^]]*)]].*", "$1");
    }
}
