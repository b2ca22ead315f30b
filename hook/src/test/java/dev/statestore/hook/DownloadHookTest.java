package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Checks how each engine's download callback maps its arguments to the cache. */
final class DownloadHookTest extends HookTestBase {
    private static final String FILE_URI = "s3://state/orders/000012.sst";
    private static final CloseableRegistry OPEN_REGISTRY = new CloseableRegistry(false);

    public record FileStateHandle(String getFilePath, long getStateSize) {}

    public record SegmentFileStateHandle(String getFilePath, long getStartPos, long getStateSize) {}

    public record ByteStreamStateHandle(long getStateSize) {}

    public record HandleAndLocalPath(Object getHandle) {}

    public record CloseableRegistry(boolean isClosed) {}

    public record HadoopPath(URI toUri) {
        @Override
        public String toString() {
            return toUri.toString();
        }
    }

    private Path destination;

    @BeforeEach
    void resolveDestination() {
        destination = directory.resolve("db/000012.sst");
    }

    @Test
    void flinkFileIsServedByItsUri() throws Exception {
        publishObject(FILE_URI, "state");
        assertTrue(FlinkHook.serveFromCache(new FileStateHandle(FILE_URI, 5), destination, OPEN_REGISTRY));
        assertEquals("state", Files.readString(destination));
    }

    @Test
    void flinkSegmentIsServedByItsUriAndOffset() throws Exception {
        publishObject(FILE_URI + "#4096", "state");
        Object handle = new SegmentFileStateHandle(FILE_URI, 4096, 5);
        assertTrue(FlinkHook.serveFromCache(handle, destination, OPEN_REGISTRY));
    }

    @Test
    void flinkMissIsCountedButInlineStateIsNot() throws Exception {
        assertFalse(FlinkHook.serveFromCache(new ByteStreamStateHandle(3), destination, OPEN_REGISTRY));
        assertFalse(FlinkHook.serveFromCache(new FileStateHandle(FILE_URI, 5), destination, OPEN_REGISTRY));
        assertEquals("0, 0, 5", readByteCounts());
        assertNull(Agent.status.getError());
    }

    @Test
    void flinkBulkCopyExcludesCachedFiles() throws Exception {
        Object file = new HandleAndLocalPath(new FileStateHandle(FILE_URI, 5));
        assertFalse(FlinkHook.shouldCopyInBulk(false, file));
        assertTrue(FlinkHook.shouldCopyInBulk(true, file));
        publishObject(FILE_URI, "state");
        assertFalse(FlinkHook.shouldCopyInBulk(true, file));
    }

    @Test
    void flinkCallbackRecordsAnErrorInsteadOfThrowing() {
        assertFalse(FlinkHook.serveFromCache(new FileStateHandle(FILE_URI, 5), destination, "not a registry"));
        assertTrue(Agent.status.getError().contains("NoSuchMethodException: java.lang.String.isClosed"));
    }

    @Test
    void sparkFileIsServedWithoutTheFileSystem() throws Throwable {
        publishObject(FILE_URI, "state");
        Object source = new HadoopPath(URI.create(FILE_URI));
        SparkExecutorHook.copyToLocalFile(null, source, new HadoopPath(destination.toUri()));
        assertEquals("state", Files.readString(destination));
    }
}
