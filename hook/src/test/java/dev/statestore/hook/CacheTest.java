package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assertions.fail;

import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** The cache calls {@code isCancelled} on every poll of a request, so tests simulate the follower in that callback. */
final class CacheTest extends HookTestBase {
    private static final String URI = "s3://state/café/000012.sst";
    private static final String CONTENTS = "state";
    private static final Callable<Boolean> FAIL_ON_REQUEST = () -> fail("the cache must not make a request");

    private Path destination;
    private Path requestFile;

    @BeforeEach
    void resolvePaths() throws Exception {
        destination = directory.resolve("db/000012.sst");
        requestFile = cacheDirectory.resolve("wanted").resolve(Cache.computeKey(URI));
    }

    private boolean serveFile(Callable<Boolean> onPoll) throws Exception {
        return Agent.cache.serveFile(URI, CONTENTS.length(), destination, onPoll);
    }

    @Test
    void keysMatchTheFixtureSharedWithRust() throws Exception {
        List<String> lines = Files.readAllLines(PROTOCOL_FIXTURES.resolve("cache-keys.tsv"));
        assertFalse(lines.isEmpty());
        for (String line : lines) {
            String[] uriAndKey = line.split("\t");
            assertEquals(uriAndKey[1], Cache.computeKey(uriAndKey[0]), uriAndKey[0]);
        }
    }

    @Test
    void cachedSstIsHardLinkedAndCounted() throws Exception {
        Path object = publishObject(URI, CONTENTS);
        assertTrue(Agent.cache.canServe(URI));
        assertTrue(serveFile(FAIL_ON_REQUEST));
        assertTrue(Files.isSameFile(object, destination));
        assertEquals("5, 0, 0", readByteCounts());
    }

    @Test
    void mutableFileIsCopied() throws Exception {
        Path object = publishObject(URI, CONTENTS);
        destination = directory.resolve("db/MANIFEST-000004");
        assertTrue(serveFile(FAIL_ON_REQUEST));
        assertEquals(CONTENTS, Files.readString(destination));
        assertFalse(Files.isSameFile(object, destination));
    }

    @Test
    void missDeletesAnExistingDestination() throws Exception {
        Files.createDirectories(destination.getParent());
        Files.writeString(destination, "stale");
        assertFalse(serveFile(FAIL_ON_REQUEST));
        assertFalse(Files.exists(destination));
    }

    @Test
    void objectOfAnotherSizeIsDeleted() throws Exception {
        Path object = publishObject(URI, "too long");
        assertFalse(serveFile(FAIL_ON_REQUEST));
        assertFalse(Files.exists(object));
        assertFalse(Files.exists(destination));
    }

    @Test
    void unknownSizeIsCheckedAgainstTheSumsFile() throws Exception {
        Path object = publishObject(URI, CONTENTS);
        assertTrue(Agent.cache.serveFile(URI, Cache.UNKNOWN_SIZE, destination, FAIL_ON_REQUEST));

        Files.writeString(object, "sta");
        assertFalse(Agent.cache.serveFile(URI, Cache.UNKNOWN_SIZE, destination, FAIL_ON_REQUEST));
        assertFalse(Files.exists(object));
    }

    @Test
    void staleHeartbeatPreventsRequests() throws Exception {
        writeHeartbeat(4);
        assertFalse(Agent.cache.canServe(URI));
        assertFalse(serveFile(FAIL_ON_REQUEST));
    }

    @Test
    void missRequestsTheUriAndWaitsForTheObject() throws Exception {
        writeHeartbeat(0);
        assertTrue(serveFile(() -> {
            assertEquals(URI, Files.readString(requestFile));
            publishObject(URI, CONTENTS);
            return false;
        }));
        assertEquals(CONTENTS, Files.readString(destination));
        assertEquals("0, 5, 0", readByteCounts());
        assertFalse(Files.exists(requestFile));
    }

    @Test
    void deletedRequestEndsTheWaitWithoutBackoff() throws Exception {
        writeHeartbeat(0);
        assertFalse(serveFile(() -> {
            // Throws on a second poll.
            Files.delete(requestFile);
            return false;
        }));
        writeHeartbeat(0);
        assertTrue(Agent.cache.canServe(URI));
    }

    @Test
    void cancellationEndsTheWaitAndDeletesTheRequest() throws Exception {
        writeHeartbeat(0);
        AtomicInteger pollCount = new AtomicInteger();
        assertFalse(serveFile(() -> pollCount.incrementAndGet() > 0));
        assertEquals(1, pollCount.get());
        assertFalse(Files.exists(requestFile));
    }

    @Test
    void stalledRequestTimesOutAndSuspendsRequests() throws Exception {
        writeHeartbeat(0);
        assertFalse(serveFile(() -> false));
        writeHeartbeat(0);
        assertFalse(serveFile(FAIL_ON_REQUEST));
    }

    @Test
    void progressExtendsTheWaitBeyondTheStallTimeout() throws Exception {
        writeHeartbeat(0);
        long publishAtMs = System.currentTimeMillis() + 2_500;
        assertTrue(serveFile(() -> {
            long nowMs = System.currentTimeMillis();
            // The time changes only every 500 ms, so most polls observe no progress and check the timeout.
            Files.setLastModifiedTime(requestFile, FileTime.fromMillis(nowMs - nowMs % 500));
            if (nowMs >= publishAtMs) {
                publishObject(URI, CONTENTS);
            }
            return false;
        }));
    }

    public record RocksDbStatus(String getCode) {}

    public static final class RocksDbException extends Exception {
        private static final long serialVersionUID = 1;
        private final String code;

        RocksDbException(String code, String message) {
            super(message);
            this.code = code;
        }

        public RocksDbStatus getStatus() {
            return new RocksDbStatus(code);
        }
    }

    /** The hook computes no checksum. It relies on RocksDB to detect a corrupt file of the expected size. */
    @Test
    void checksumMismatchDiscardsServedFilesAndDisablesTheCache() throws Exception {
        Path object = publishObject(URI, CONTENTS);
        assertTrue(serveFile(FAIL_ON_REQUEST));
        Path otherStoreFile = directory.resolve("db2/000012.sst");
        assertTrue(Agent.cache.serveFile(URI, CONTENTS.length(), otherStoreFile, FAIL_ON_REQUEST));

        RocksDbHook.onRocksDbException(new RocksDbException("Corruption", "block checksum mismatch in " + destination));

        assertFalse(Files.exists(object));
        assertFalse(Files.exists(destination));
        assertTrue(Files.exists(otherStoreFile));
        assertTrue(Agent.status.getError().startsWith("RocksDB reported corruption"));
        publishObject(URI, CONTENTS);
        assertFalse(Agent.cache.canServe(URI));
        assertFalse(serveFile(FAIL_ON_REQUEST));
    }

    @Test
    void otherRocksDbErrorKeepsTheCache() throws Exception {
        publishObject(URI, CONTENTS);
        assertTrue(serveFile(FAIL_ON_REQUEST));
        RocksDbHook.onRocksDbException(new RocksDbException("IOError", "no space left for " + destination));
        assertTrue(serveFile(FAIL_ON_REQUEST));
        assertNull(Agent.status.getError());
    }

    @Test
    void corruptionBeforeAnyFileWasServedKeepsTheCache() throws Exception {
        publishObject(URI, CONTENTS);
        RocksDbHook.onRocksDbException(new RocksDbException("Corruption", "block checksum mismatch"));
        assertTrue(serveFile(FAIL_ON_REQUEST));
    }
}
