package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.statestore.hook.Status.Outcome;
import java.nio.file.Files;
import java.nio.file.Path;
import org.junit.jupiter.api.Test;

final class StatusTest extends HookTestBase {
    private static final long START_MS = 1_767_225_600_000L;

    private Path writeMapsFile(String library) throws Exception {
        return Files.writeString(directory.resolve("maps"), "7f00-7f10 r-xp 00000000 08:01 42 /lib/" + library + "\n");
    }

    @Test
    void statusFileMatchesTheFixtureSharedWithRust() throws Exception {
        Agent.status.initialize(writeMapsFile("libjemalloc.so.2"));
        Agent.status.recordBytes(Outcome.LINKED, 3_000_000_000L, START_MS);
        Agent.status.recordBytes(Outcome.LINKED, 2_000_000_000L, START_MS + 500);
        Agent.status.recordBytes(Outcome.AWAITED, 2048, START_MS + 1_000);
        Agent.status.recordBytes(Outcome.MISSED, 512, START_MS + 7_000);
        Agent.status.recordError("could not use the cache: \"café\"\nat C:\\");
        assertEquals(Files.readString(PROTOCOL_FIXTURES.resolve("hook.json")), Files.readString(statusFile));
    }

    @Test
    void initializeCreatesTheDirectoryAndAnEmptyStatus() throws Exception {
        Path file = directory.resolve("pods/uid/hook.json");
        new Status(file).initialize(writeMapsFile("libc.so.6"));
        assertEquals("{\"version\":1,\"jemalloc\":false,\"periods\":[],\"problem\":null}\n", Files.readString(file));
    }

    @Test
    void onlyTheLatest180PeriodsAreKept() throws Exception {
        for (int index = 0; index <= 180; index++) {
            Agent.status.recordBytes(Outcome.LINKED, 1, START_MS + index * 5_000L);
        }
        String json = Files.readString(statusFile);
        assertFalse(json.contains("[" + START_MS + ","));
        assertTrue(json.contains("[[" + (START_MS + 5_000) + ","));
    }

    @Test
    void onlyTheFirstErrorIsKeptAndItIsTruncated() {
        Agent.status.recordError("a".repeat(301));
        Agent.status.recordError("second error");
        assertEquals("a".repeat(300), Agent.status.getError());
    }

    @Test
    void failedWriteIsRecordedInsteadOfThrown() {
        Path file = directory.resolve("missing/hook.json");
        Status status = new Status(file);
        status.recordBytes(Outcome.MISSED, 1);
        assertTrue(status.getError().startsWith("could not write the status file " + file));
    }
}
